"""Applies the rules to the facts, predicts each remedy's peak, and chooses what to advise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from gpumagic._diagnosis import causes
from gpumagic._diagnosis.advice import Advice, Cost, fits
from gpumagic._diagnosis.rules import activations, arrays, holders, optimiser, precision
from gpumagic._diagnosis.timeline import peak_of, without_guesses
from gpumagic._records.diagnosis import Conclusion, Need, Remedy
from gpumagic._records.facts import Facts
from gpumagic._records.messages import Message

RULES = [*holders.RULES, *optimiser.RULES, *activations.RULES, *precision.RULES, *arrays.RULES]
_ALSO = ", and also "
_MOST_ADVISED = 3
_LEAST_PEAK = 64 * 2**20  # to be worth lowering
_LEAST_SHARE = 0.1  # of the peak, for a remedy that is not needed, or not enough
_LEAST_SHARE_IN_A_PAIR = 0.03
_LEAST_FAULT = 0.15  # of the peak, for a fault to be named as the cause although another remedy comes first


@dataclass(frozen=True, eq=False)
class _Option:
    """One remedy, or two together."""

    parts: tuple[Advice, ...]
    peak_bytes: int | None
    saving: float  # as a share of the peak, with the guesses
    fits: bool
    is_too_little: bool  # even without the guesses

    @property
    def cost(self) -> tuple[Cost, ...]:
        return tuple(sorted((advice.cost for advice in self.parts), reverse=True))


def _predict(facts: Facts, parts: tuple[Advice, ...], before: int) -> _Option:
    allocations = list(facts.allocations)
    for advice in parts:
        if advice.change is None:
            # Such a remedy goes as far as the user takes it.
            return _Option(parts, None, _LEAST_SHARE, fits=True, is_too_little=False)
        allocations = advice.change(allocations)
    more_room = sum(advice.more_room_bytes for advice in parts)
    room = None if facts.room_bytes is None else facts.room_bytes + more_room
    peak = peak_of(without_guesses(allocations))
    saving = (before - peak_of(allocations) + more_room) / max(1, before)
    is_too_little = room is not None and peak > room
    return _Option(parts, peak, saving, room is not None and fits(allocations, room), is_too_little)


def _pairs(facts: Facts, singles: Sequence[_Option], before: int) -> Iterator[_Option]:
    # The second of two may only take effect once the first has moved the peak.
    predicted = [option.parts[0] for option in singles if option.peak_bytes is not None]
    savings = {option.parts[0]: option.saving for option in singles}
    for first, second in combinations(predicted, 2):
        pair = _predict(facts, (first, second), before)
        if first.kind != second.kind and pair.saving >= max(savings[first], savings[second]) + _LEAST_SHARE_IN_A_PAIR:
            yield pair


def _is_a_fault(option: _Option) -> bool:
    return all(advice.cause and advice.cost <= Cost.TIME for advice in option.parts)


def _to_close_the_gap(facts: Facts, singles: Sequence[_Option], before: int) -> list[_Option]:
    helpful = [option for option in singles if option.saving > 0]
    enough = [option for option in helpful if option.fits]
    if all(option.cost >= (Cost.NARROWER_TYPE,) for option in enough):
        pairs = list(_pairs(facts, singles, before))
        enough += [pair for pair in pairs if pair.fits]
        helpful += pairs
    enough = [option for option in enough if option.cost < (Cost.NARROWER_TYPE,)] or enough
    enough.sort(key=lambda option: (option.cost, -option.saving))
    rest = [option for option in helpful if not option.fits and option.saving >= _LEAST_SHARE]
    rest.sort(key=lambda option: -option.saving)
    if enough:
        rest = [option for option in rest if not option.is_too_little]
    if any(option.peak_bytes is not None or _is_a_fault(option) for option in enough):
        # Beside a remedy that is sure to help, only a fault is worth mending.
        rest = list(filter(_is_a_fault, rest))
    return [*enough, *rest]


def _to_lower_the_peak(singles: Sequence[_Option], before: int) -> list[_Option]:
    return [option for option in singles if option.saving >= _LEAST_SHARE] if before >= _LEAST_PEAK else []


def _text(option: _Option, is_enough: bool | None) -> Message:
    effects = dict.fromkeys(word for advice in option.parts for word in advice.effect.split(", "))
    if any(advice.changes_results for advice in option.parts):
        effects.pop("same results", None)
    effect = ", ".join([*effects, "but not enough"] if is_enough is False else effects)
    actions = [advice.action for advice in option.parts]
    in_a_program = _ALSO.join(action.in_a_program for action in actions)
    return Message(f"{_ALSO.join(actions)}: {effect}", in_a_program=f"{in_a_program}: {effect}")


def _remedy(facts: Facts, option: _Option, *, is_advised: bool) -> Remedy:
    is_enough = None
    if option.is_too_little:
        is_enough = False
    elif option.fits and option.peak_bytes is not None and facts.is_complete:
        is_enough = True
    codes = [advice.code for advice in option.parts]
    code = "\n".join(filter(None, [optimiser.repair_code(facts), *codes])) if all(codes) else ""
    kind = "+".join(advice.kind for advice in option.parts)
    changes_results = any(advice.changes_results for advice in option.parts)
    shows_code = bool(code) and any(advice.needs_code for advice in option.parts)
    text = _text(option, is_enough)
    return Remedy(kind, text, code, option.peak_bytes, changes_results, is_enough, is_advised, shows_code)


def _faults(options: Sequence[_Option]) -> list[Message]:
    return [advice.cause for option in options for advice in option.parts if advice.cause]


def conclude(facts: Facts, limit: str = "") -> Conclusion:
    """Gives the verdict on some work. `limit` names the setting that made its room, if one did."""
    need = peak_of(without_guesses(facts.allocations))
    generous_need = peak_of(facts.allocations)
    applying = filter(None, (rule(facts) for rule in RULES))
    singles = [_predict(facts, (advice,), generous_need) for advice in applying]
    singles.sort(key=lambda option: (option.cost, -option.saving))
    has_gap = facts.request is not None or (facts.room_bytes is not None and need > facts.room_bytes)
    best = _to_close_the_gap(facts, singles, generous_need) if has_gap else _to_lower_the_peak(singles, generous_need)
    advised = best[:_MOST_ADVISED]
    remedies = [_remedy(facts, option, is_advised=True) for option in advised]
    remedies += [_remedy(facts, option, is_advised=False) for option in singles if option not in advised]
    major = [option for option in singles if option.saving >= _LEAST_FAULT]
    faults = _faults(advised[:1]) or _faults(major if has_gap or advised else [])[:1]
    found = causes.of_a_gap(facts, faults) if has_gap else faults
    return Conclusion(
        Need(need, facts.room_bytes, not facts.is_complete, limit, facts.request.stuck_bytes if facts.request else 0),
        tuple(filter(None, [*found, optimiser.repair_note(facts)])),
        tuple(remedies),
        max(0, generous_need - (facts.room_bytes or 0)),
    )
