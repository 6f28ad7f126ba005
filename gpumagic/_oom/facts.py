"""Gathers the facts of a failed allocation: what was alive, what of it the failed cell had made, and what for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gpumagic._libraries.describing import CallFrame, SavedGraph
from gpumagic._libraries.protocol import Library
from gpumagic._oom.failed_call import Replaced, names_of_locals
from gpumagic._oom.source import Writes, writes_of
from gpumagic._oom.step import FailedStep, WholeStep
from gpumagic._process.sites import is_users_file
from gpumagic._records.facts import Allocation, ArrayInfo, Facts, Loop, Request, Use
from gpumagic._records.kinds import Kind, PeakRole, Phase
from gpumagic._snapshot.allocations import AllocationId, id_of
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.roles import Held, copies_weights, held_on, weight_sizes
from gpumagic._snapshot.training import Setup, find_setup, trained_ids
from gpumagic._snapshot.walk import Reach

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


class Gathering:
    """Sorts the allocations of one GPU. It refers to the user's objects."""

    def __init__(self, ownership: Ownership, failure: Failure) -> None:
        self._ownership = ownership
        self._failure = failure
        self._frames = failure.frames
        self._stack = tuple(
            (frame.code.co_filename, frame.line, frame.code.co_name) for frame in reversed(self._frames)
        )
        users_frames = [frame for frame in self._frames if is_users_file(frame.code.co_filename)]
        self._writes = [(frame, writes_of(frame.code)) for frame in users_frames]
        self._locals = names_of_locals(ownership)
        self._held = held_on(ownership, failure.ordinal)
        describer = failure.library.describer
        variables = [value for frame in self._frames for value in frame.variables.values()]
        self._loop = describer.loop_of(self._stack, variables) if describer else Loop()

    @cached_property
    def _cell(self) -> Writes:
        """Gives what the code at the top level changes, and what its functions add to its variables."""
        cell = Writes()
        for frame, writes in self._writes:
            if frame.code.co_name.startswith(("<module", "<cell")):
                cell.assigned |= writes.assigned
            cell.added_to |= writes.added_to - frame.variables.keys()
            cell.joined |= writes.joined - frame.variables.keys()
        return cell

    @cached_property
    def _growing_names(self) -> tuple[set[str], set[str]]:
        """Gives the holders that a loop adds to, and those that it replaces by a longer array."""
        added_to = set(self._cell.added_to)
        joined = set(self._cell.joined)
        for frame, writes in self._writes:
            added_to |= {f"{name} in {frame.code.co_name}" for name in writes.added_to}
            joined |= {f"{name} in {frame.code.co_name}" for name in writes.joined}
        if self._loop.is_evaluating:
            joined |= {name for name in self._locals.values() if name.startswith("all_")}
        return added_to, joined

    def _is_of_call(self, allocation: AllocationId) -> bool:
        owner = self._ownership.owners.get(allocation)
        return owner is not None and owner.root.kind == Kind.TRACEBACK

    def _plain(self, allocation: AllocationId, held: Held) -> Allocation:
        is_of_call = self._is_of_call(allocation)
        holder = self._locals.get(allocation, "") if is_of_call else held.holder
        use = Use.NONE if is_of_call else held.use
        is_new = is_of_call or holder in self._cell.assigned or holder in self._cell.added_to
        return Allocation(0, 0, held.size, held.role, use, holder, held.array, is_new)

    def _sorted(self) -> dict[AllocationId, Allocation]:
        """Gives each allocation with what can be said of it without a model."""
        allocations = {allocation: self._plain(allocation, held) for allocation, held in self._held.items()}
        by_holder: dict[str, list[AllocationId]] = defaultdict(list)
        for key, allocation in allocations.items():
            by_holder[allocation.holder].append(key)
        total = sum(allocation.size for allocation in allocations.values())
        for holder, keys in by_holder.items():
            use = self._use_of_holder(holder, [allocations[key] for key in keys], total) if holder else None
            for key in keys if use else ():
                allocations[key] = allocations[key]._replace(use=use or Use.NONE, is_new=use is Use.GROWING)
        self._sort_leftovers(allocations)
        return allocations

    def _use_of_holder(self, holder: str, own: Sequence[Allocation], total: int) -> Use | None:
        added_to, joined = self._growing_names
        old_value = self._failure.old_value
        roles = Counter[PeakRole]()
        for allocation in own:
            roles[allocation.role] += allocation.size
        is_large = roles.total() >= total * _LEAST_GROWTH
        if holder in added_to and roles[PeakRole.ACTIVATIONS] * 2 > roles.total():
            return Use.KEPT_GRAPH
        if (
            is_large
            and not roles[PeakRole.WEIGHTS]
            and (holder in joined or (holder in added_to and own[_LEAST_PIECES - 1 :]))
        ):
            return Use.GROWING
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
            f"{name} in {frame.code.co_name}"
            for frame, _ in self._writes
            for name, value in frame.variables.items()
            if issubclass(type(value), dict)
        }

    @cached_property
    def _weight_sizes(self) -> list[Counter[int]]:
        return weight_sizes(self._ownership)

    def _sort_leftovers(self, allocations: dict[AllocationId, Allocation]) -> None:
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

    def _passing(self) -> Iterator[Allocation]:
        """Gives the request, and what has gone since."""
        failure = self._failure
        describer = failure.library.describer
        use = describer.use_of(self._frames, failure.array) if describer and failure.array else Use.NONE
        holder = failure.library.allocator.compiled_function(failure.size)
        if holder:
            use = Use.COMPILED
        elif self._loop.is_loading:
            use = Use.SECOND_WEIGHTS
        request = Allocation(0, 0, failure.size, PeakRole.TEMPORARIES, use, holder, failure.array, is_new=True)
        yield request
        yield request._replace(size=failure.gone_bytes, array=None)

    def _graph(self, trained: frozenset[int]) -> SavedGraph:
        """Reads the graph of the pass that failed, without those that a loop has collected."""
        describer = self._failure.library.describer
        assert describer
        added_to, _ = self._growing_names
        values = []
        for frame in self._frames:
            kept = {name for name in frame.variables if f"{name} in {frame.code.co_name}" in added_to}
            values += [value for name, value in frame.variables.items() if name not in kept]
        for root in self._ownership.roots.entries:
            if root.kind == Kind.VARIABLE and root.name in self._cell.assigned - added_to:
                values.append(root.values[0])
        # A model's output is often a tuple or a dict.
        inner = [dict.values(value) if issubclass(type(value), dict) else value for value in values if _is_short(value)]
        return describer.read_graph([*values, *(value for part in inner for value in part)], trained)

    def _find_setup(self, graph: SavedGraph, phase: Phase) -> Setup | None:
        library = self._failure.library
        describer = library.describer
        training = library.training
        assert describer
        assert training
        running = describer.running_model(self._frames)
        updated = frozenset(map(id, training.weights_in([frame.variables.get("self") for frame in self._frames])))
        ids = updated if phase is Phase.OPTIMISER else graph.weight_ids

        def has_run(name: str, model: Any) -> int:
            if running is not None:
                return int(training.path_to(model, running) is not None)
            return len(ids.intersection(map(id, describer.weights_of(model))))

        return find_setup(self._ownership, library, has_run)

    def _will_run_backward(self, setup: Setup, phase: Phase, builds_graph: bool) -> bool:
        loop = self._loop
        if phase in (Phase.BACKWARD, Phase.OPTIMISER):
            return True
        if not builds_graph or loop.is_evaluating or loop.is_generating:
            return False
        callers = [writes for frame, writes in self._writes if frame.code.co_name != "forward"]
        if callers and callers[-1].mentions_backward:
            return True
        if setup.model.is_in_eval_mode and not setup.model.has_checkpointing:
            return False
        return setup.optimiser is not None or any(writes.mentions_backward for writes in callers)

    def facts(self, room_bytes: int | None, request: Request) -> Facts:
        failure = self._failure
        library = failure.library
        allocations = self._sorted()
        rest = Allocation(0, 0, failure.unlisted_bytes, PeakRole.UNNAMED)
        facts = Facts(library.name, (), room_bytes, is_complete=False, request=request, loop=self._loop)
        if library.training and library.describer and not self._ownership.threads:
            phase = library.training.purpose_of(self._stack)[0].phase or Phase.FORWARD
            graph = self._graph(trained_ids(self._ownership, library.training))
            setup = self._find_setup(graph, phase)
            if setup:
                return self._of_a_step(facts, allocations, rest, setup, graph, phase)
        return replace(facts, allocations=[rest, *_with_a_guess([*allocations.values(), *self._passing()])])

    def _of_a_step(
        self,
        facts: Facts,
        allocations: dict[AllocationId, Allocation],
        rest: Allocation,
        setup: Setup,
        graph: SavedGraph,
        phase: Phase,
    ) -> Facts:
        describer = setup.describer
        position = describer.position(self._frames, setup.module)
        builds_graph = bool(graph.weight_ids)
        loop = replace(
            self._loop,
            batch_size=position.inputs.shape[0] if position.inputs else graph.batch_size,
            has_backward=self._will_run_backward(setup, phase, builds_graph),
            builds_graph=builds_graph,
            is_recomputing=self._loop.is_recomputing
            or (setup.model.has_checkpointing and not setup.model.is_in_eval_mode),
        )
        step = FailedStep(
            setup.model, setup.optimiser, loop, phase, position, [rest], [], [], [], list(self._passing())
        )
        step.missing_state_bytes = setup.missing_state_bytes
        step.is_compiled = any("_aot_autograd" in filename for filename, _, _ in self._stack)
        if not setup.trained.isdisjoint(graph.weight_ids) or (phase is Phase.FORWARD and setup.trained):
            step.untrained = describer.untrained_module(setup.models, self._untrained_ids(setup, graph))
        self._divide(step, allocations, setup, graph)
        if phase is Phase.OPTIMISER and setup.optimiser and setup.optimiser.state_bytes is not None:
            # What the update makes is known in full.
            step.passing = []
        whole = WholeStep(step)
        has_tokens = position.inputs is not None and len(position.inputs.shape) == 2 and not loop.is_generating
        return replace(
            facts,
            allocations=whole.allocations(),
            is_complete=whole.is_complete,
            phase=phase,
            request=facts.request and replace(facts.request, layer=position.layer),
            model=setup.model,
            optimiser=setup.optimiser,
            loop=loop,
            used_positions=position.inputs.shape[1] if position.inputs and has_tokens else None,
        )

    @staticmethod
    def _untrained_ids(setup: Setup, graph: SavedGraph) -> frozenset[int]:
        """Gives the weights that no optimiser has, of the models that the graph has reached."""
        weights = (frozenset(map(id, setup.describer.weights_of(model))) for model in setup.models.values())
        return frozenset().union(*(ids for ids in weights if ids & graph.weight_ids)) - setup.trained

    def _divide(
        self, step: FailedStep, allocations: dict[AllocationId, Allocation], setup: Setup, graph: SavedGraph
    ) -> None:
        saved = {id_of(address): array for address, array in graph.arrays.items()}
        caches = [] if step.loop.builds_graph else setup.describer.caches(self._frames)
        spans = self._ownership.walker(Reach.DATA, stop_at_variables=False).walk(caches).spans
        cached = set(self._ownership.allocations.ids_of_spans(spans))
        outer_functions = {frame.code.co_name for frame, _ in self._writes} - {"forward"}
        for key, allocation in allocations.items():
            is_of_call = self._is_of_call(key)
            kept = saved.get(key)
            is_ordinary = allocation.use in (Use.NONE, Use.KEPT_GRAPH, Use.MOVABLE) and (
                allocation.is_new or is_of_call
            )
            if allocation.role is PeakRole.GRADIENTS and allocation.use is Use.NONE:
                step.gradients.append(allocation)
            elif kept and (is_ordinary or allocation.role is PeakRole.ACTIVATIONS):
                is_needless = kept.is_needless and bool(step.untrained)
                fields = {"holder": step.untrained if is_needless else "", "is_needless": is_needless}
                step.saved.append(
                    allocation._replace(use=kept.use, array=kept.array, autocast_share=kept.autocast_share, **fields)  # type: ignore[arg-type]
                )
            elif allocation.role is PeakRole.ACTIVATIONS and allocation.use is Use.NONE:
                step.saved.append(allocation._replace(holder=""))
            elif key in cached and allocation.role is PeakRole.VARIABLES:
                step.cache.append(allocation._replace(use=Use.NONE))
            elif is_of_call and is_ordinary and allocation.role is PeakRole.VARIABLES:
                is_outer = allocation.holder.partition(" in ")[2] in outer_functions
                use = setup.describer.use_of(self._frames, allocation.array) if allocation.array else Use.NONE
                if is_outer and use is Use.NONE:
                    step.lasting.append(allocation)
                else:
                    step.passing.append(allocation._replace(role=PeakRole.TEMPORARIES, use=use))
            else:
                step.lasting += _with_more_growth(allocation)


def _is_short(value: Any) -> bool:
    return (type(value) is tuple and len(value) < 16) or (issubclass(type(value), dict) and dict.__len__(value) < 16)


def _with_more_growth(allocation: Allocation) -> list[Allocation]:
    is_growing = allocation.use in (Use.GROWING, Use.KEPT_GRAPH)
    return [allocation, allocation._replace(is_guess=True)] if is_growing else [allocation]


def _with_a_guess(allocations: Sequence[Allocation]) -> list[Allocation]:
    """Adds what work of an unknown kind may still need: as much again as it has made, but for its request.

    A call that was building something up was probably not about to finish.
    """
    *alive, request, gone = allocations
    is_growing = any(allocation.use in (Use.GROWING, Use.KEPT_GRAPH) for allocation in alive)
    made = [
        allocation
        for allocation in (*alive, gone)
        if allocation.use in (Use.GROWING, Use.KEPT_GRAPH)
        or (allocation.is_new and not is_growing and not _is_global(allocation))
    ]
    return [*alive, request, gone, *(allocation._replace(is_guess=True) for allocation in made)]


def _is_global(allocation: Allocation) -> bool:
    return allocation.holder.isidentifier() and allocation.use is not Use.COMPILED
