"""The view of what --fit found."""

from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter

from gpumagic._core.units import format_list, format_size, format_times
from gpumagic._records.fit import Fit, Trial, Verdict
from gpumagic._render.ledger import no_gpu_section
from gpumagic._render.view import Grid, Section, view


def _limit(fit: Fit) -> str:
    size = format_size(fit.limit_bytes)
    return f"the budget of {size}" if fit.is_budget else f"the {size} that this process can have"


def _answer(fit: Fit) -> Section:
    if fit.verdict is Verdict.INDEPENDENT:
        return Section(
            f"The peak does not depend on {fit.name}",
            [f"it was {format_size(fit.needed_bytes)} up to {fit.name} = {fit.value:,}"],
            notes=[
                f"If an earlier cell builds the batch or the DataLoader from {fit.name}, build it in this cell.",
                "Otherwise something else makes the peak, such as the optimiser's step, and a larger value may fit.",
            ],
        )
    if fit.verdict is Verdict.FALLS:
        return Section(
            f"The peak falls as {fit.name} rises", ["`--fit` needs a variable that raises it, such as a size"]
        )
    if fit.verdict is Verdict.PEAKS_MISSED:
        advice = "`%config GpuMagics.sample_interval = 0.001` samples more often"
        return Section(f"No value of {fit.name} was found", [f"the sampled peak fell as {fit.name} rose", advice])
    if fit.verdict is Verdict.PILES_UP:
        return Section(
            "Each run adds to what the last one kept",
            [f"so what a value of {fit.name} needs in the long run is unknown"],
            notes=["If the cell appends to a list or keeps older results, let it drop them first, and try again."],
        )
    if fit.verdict is Verdict.NOTHING_FITS:
        need = "runs out of memory" if fit.needed_bytes is None else f"needs {format_size(fit.needed_bytes)}"
        return Section(f"No value of {fit.name} fits in {_limit(fit)}", [f"{fit.name} = 1 {need}"])
    if fit.value is None or fit.needed_bytes is None or fit.limit_bytes is None:
        reason = "too few runs were completed"
        if fit.trials and fit.limit_bytes is None:
            reason = "the driver does not say how much memory is free"
        return Section(f"No value of {fit.name} was found", [reason])
    spare = fit.limit_bytes - fit.needed_bytes
    facts = [f"checked at {format_size(fit.needed_bytes)}"]
    # A budget is for what is in use, and fragmentation is not.
    if not fit.is_budget and fit.fragmentation_bytes * 100 > fit.limit_bytes:
        spare = max(0, spare - fit.fragmentation_bytes)
        facts.append(f"repeats lose about {format_size(fit.fragmentation_bytes)} to fragmentation")
    facts.append(f"{format_size(spare)} ({spare / max(1, fit.limit_bytes):.0%}) to spare")
    if fit.verdict is Verdict.AT_LEAST:
        facts.append("a larger value may fit too")
    return Section(f"{fit.name} = {fit.value:,} fits in {_limit(fit)}", facts)


def _doubts(fit: Fit) -> Iterator[str]:
    trials = sorted(fit.trials[1:], key=attrgetter("value"))
    needs = {trial.value: trial.needed_bytes for trial in trials}
    if any(lower > upper * 1.1 for lower, upper in pairwise(needs.values())):
        yield f"A larger {fit.name} once needed less. If the cell's input varies, try it with the largest input."
    highest = max(trial.peak_bytes for trial in fit.trials)
    capped = {trial.value for trial in fit.trials if trial.peak_bytes == highest}
    if fit.verdict is Verdict.AT_LEAST and len(capped) > 1 and fit.value in capped and not fit.unfinished_value:
        yield f"The peak did not grow beyond {fit.name} = {min(capped):,}, so the cell may be capping it."


def _notes(fit: Fit) -> Iterator[str]:
    factors = zip(fit.formula, ("", f" × {fit.name}", f" × {fit.name}²"), strict=False)
    terms = [format_size(round(factor)) + power for factor, power in factors if factor >= 1]
    if terms:
        yield f"On {fit.gpu.label if fit.gpu else 'the GPU'} the cell needs about {' + '.join(terms)}."
    if fit.value and any(trial.kept_bytes * 100 > trial.peak_bytes for trial in fit.trials[1:]):
        yield "What a run keeps counts towards its need, since the next run starts with it."
    if fit.verdict in (Verdict.FOUND, Verdict.AT_LEAST) and not any(trial.ran_out for trial in fit.trials):
        yield from _doubts(fit)
    if not all(trial.is_exact for trial in fit.trials):
        yield "Some peaks were sampled, so a brief one may have been missed."
    if fit.unfinished_value:
        yield f"The run with {fit.name} = {fit.unfinished_value:,} did not finish."
    if fit.unfinished_value and not fit.trials:
        yield f"`--fit` starts at 2, or at 1 if {fit.name} is 1. A cell that needs more can use `32 * {fit.name}`."
    if fit.left and len(fit.trials) > 1:
        names = format_list([f"{item.path} ({format_size(item.size_bytes)})" for item in fit.left])
        yield f"The runs have left {names}."
    yield f"The cell ran {format_times(fit.runs)}. {fit.name} is {fit.original_value:,} again."


def _row(trial: Trial) -> tuple[str, ...]:
    remark = "ran out of memory, and caught the error" if trial.ran_out else ""
    return f"{trial.value:,}", format_size(trial.peak_bytes), format_size(max(0, trial.kept_bytes)), remark


@view.register
def _(fit: Fit) -> list[Section]:
    if fit.verdict is Verdict.NO_GPU:
        return [no_gpu_section(fit.no_gpu_reason), Section(notes=list(_notes(fit)))]
    grid = Grid((fit.name, "peak", "kept", ""), ">>><", list(map(_row, fit.trials))) if fit.trials else None
    return [_answer(fit), Section(grid=grid, notes=list(_notes(fit)))]
