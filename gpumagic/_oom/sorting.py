"""Sorts what was alive at a failed allocation, as far as that can be done without a model.

It tells what the failed cell had made from what was there before, and finds what grows or is a needless copy.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gpumagic._libraries.describing import CallFrame
from gpumagic._libraries.protocol import Library
from gpumagic._oom.failed_call import Replaced, names_of_locals
from gpumagic._oom.source import Writes, writes_of
from gpumagic._process.sites import is_users_file
from gpumagic._records.facts import Allocation, ArrayInfo, Loop, Use
from gpumagic._records.kinds import Kind, PeakRole
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.roles import Held, copies_weights, held_on, weight_sizes

_GARBAGE = "garbage (often an earlier error's traceback)"
_LEAST_PIECES = 2
_LEAST_GROWTH = 0.15  # of what is alive


@dataclass
class Failure:
    """A failed allocation, with the frames of its call, outermost first."""

    library: Library
    ordinal: int
    frames: Sequence[CallFrame]
    size: int
    array: ArrayInfo | None
    gone_bytes: int  # what was alive then, and went as the error unwound
    unlisted_bytes: int  # what is alive in no allocation that is known
    live_at_start: int  # of the cell
    old_value: Replaced | None
    counts_spilled: bool


def is_top_level(frame: CallFrame) -> bool:
    return frame.code.co_name.startswith(("<module", "<cell"))


def holder_name(name: str, frame: CallFrame) -> str:
    return name if is_top_level(frame) else f"{name} in {frame.code.co_name}"


def _holders(names: set[str], frame: CallFrame) -> set[str]:
    return {holder_name(name, frame) if name in frame.variables else name for name in names}


class Sorting:
    """The allocations of one GPU. It refers to the user's objects."""

    def __init__(self, ownership: Ownership, failure: Failure, loop: Loop) -> None:
        self._ownership = ownership
        self._failure = failure
        self._loop = loop
        self._locals = names_of_locals(ownership)
        users_frames = [frame for frame in failure.frames if is_users_file(frame.code.co_filename)]
        self.writes = [(frame, writes_of(frame.code, frame.line)) for frame in users_frames]
        self.cell = self._joined_writes()
        self.gone_bytes = failure.gone_bytes  # of the failed call's own
        self.leftovers: list[Allocation] = []  # those that have gone since the failure

    def _joined_writes(self) -> Writes:
        """Gives what the failed code changes, by the names of the holders. Only global names count as assigned."""
        cell = Writes()
        is_on_way_to_backward = False
        for frame, writes in self.writes:
            if is_top_level(frame):
                cell.assigned |= writes.assigned
            # A graph that is built up for one backward pass is needed.
            needed = set(writes.trained_on)
            if frame.code.co_name == "forward":
                needed |= writes.assigned
            if is_on_way_to_backward:
                needed |= writes.returned
            is_on_way_to_backward |= writes.leads_to_backward
            cell.added_to |= _holders(writes.added_to - needed, frame)
            cell.growing |= _holders(writes.growing - needed, frame)
            cell.joined |= _holders(writes.joined - needed, frame)
        if self._loop.is_evaluating:
            cell.joined |= {name for name in self._locals.values() if name.startswith("all_")}
        return cell

    def is_of_call(self, key: AllocationId) -> bool:
        owner = self._ownership.owners.get(key)
        return owner is not None and owner.root.kind == Kind.TRACEBACK

    def allocations(self) -> dict[AllocationId, Allocation]:
        held = held_on(self._ownership, self._failure.ordinal, counts_spilled=self._failure.counts_spilled)
        allocations = {key: self._plain(key, held[key]) for key in held}
        self._mark_holders(allocations)
        self._mark_leftovers(allocations)
        return allocations

    def _plain(self, key: AllocationId, held: Held) -> Allocation:
        if self.is_of_call(key):
            return Allocation(0, 0, held.size, held.role, Use.NONE, self._locals.get(key, ""), held.array, is_new=True)
        is_new = held.holder in self.cell.assigned or held.holder in self.cell.added_to
        return Allocation(0, 0, held.size, held.role, held.use, held.holder, held.array, is_new)

    def _mark_holders(self, allocations: dict[AllocationId, Allocation]) -> None:
        by_holder: dict[str, list[AllocationId]] = defaultdict(list)
        for key, allocation in allocations.items():
            if allocation.holder:
                by_holder[allocation.holder].append(key)
        total = sum(allocation.size for allocation in allocations.values())
        for holder, keys in by_holder.items():
            use = self._use_of_holder(holder, [allocations[key] for key in keys], total)
            if use:
                for key in keys:
                    allocations[key] = allocations[key]._replace(use=use, is_new=use is Use.GROWING)

    def _use_of_holder(self, holder: str, own: Sequence[Allocation], total: int) -> Use | None:
        roles = Counter[PeakRole]()
        for allocation in own:
            roles[allocation.role] += allocation.size
        if holder in self.cell.added_to and roles[PeakRole.ACTIVATIONS] * 2 > roles.total():
            return Use.KEPT_GRAPH
        grows = holder in self.cell.joined or (holder in self.cell.growing and len(own) >= _LEAST_PIECES)
        if grows and roles.total() >= total * _LEAST_GROWTH and not roles[PeakRole.WEIGHTS]:
            return Use.GROWING
        old_value = self._failure.old_value
        if old_value and holder in old_value.holders:
            return Use.OLD_VALUE
        if " in " not in holder or roles.keys() != {PeakRole.VARIABLES}:
            return None
        sizes = (allocation.array.size_bytes for allocation in own if allocation.array)
        is_copy = holder in self._users_dicts and copies_weights(sizes, self._weight_sizes)
        return Use.SECOND_WEIGHTS if is_copy or self._loop.is_loading else None

    @cached_property
    def _users_dicts(self) -> set[str]:
        return {
            holder_name(name, frame)
            for frame, _ in self.writes
            for name, value in frame.variables.items()
            if issubclass(type(value), dict)
        }

    @cached_property
    def _weight_sizes(self) -> list[Counter[int]]:
        return weight_sizes(self._ownership)

    def _mark_leftovers(self, allocations: dict[AllocationId, Allocation]) -> None:
        """Takes garbage and FFT plans for leftovers only as far as that much was there before the cell."""
        kinds: dict[Kind, list[AllocationId]] = {Kind.GARBAGE: [], Kind.FFT_PLANS: []}
        older_bytes = 0
        for key, allocation in allocations.items():
            owner = self._ownership.owners.get(key)
            if owner and owner.root.kind in kinds:
                kinds[owner.root.kind].append(key)
            elif not allocation.is_new and allocation.role is not PeakRole.GRADIENTS:
                older_bytes += allocation.size
        unexplained = self._failure.live_at_start - older_bytes
        for kind, keys in kinds.items():
            for key in sorted(keys, key=lambda key: -allocations[key].size):
                allocation = allocations[key]
                if allocation.size <= unexplained:
                    unexplained -= allocation.size
                    holder = _GARBAGE if kind == Kind.GARBAGE else allocation.holder
                    allocations[key] = allocation._replace(use=Use.LEFTOVER, holder=holder, role=PeakRole.VARIABLES)
                else:
                    allocations[key] = allocation._replace(use=Use.NONE, holder="", is_new=True)
        if self._ownership.runtime.had_error_at_start and unexplained > 0:
            # The earlier error went when this one took its place.
            size = min(unexplained, self.gone_bytes)
            self.gone_bytes -= size
            self.leftovers.append(Allocation(0, 0, size, PeakRole.VARIABLES, Use.LEFTOVER, _GARBAGE))
