"""Gathers the facts of a failed allocation: which work it was part of, and what that work needs as a whole."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from gpumagic._libraries.describing import Describer, SavedArray, SavedGraph
from gpumagic._libraries.tracing import Training
from gpumagic._oom.sorting import Failure, Sorting, holder_name
from gpumagic._oom.step import FailedStep, WholeStep
from gpumagic._process.sites import is_users_file
from gpumagic._records.facts import UNBOUNDED, Allocation, Facts, Loop, Request, Use
from gpumagic._records.kinds import Kind, PeakRole, Phase
from gpumagic._snapshot.allocations import AllocationId, id_of
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.training import Setup, find_setup, trained_ids
from gpumagic._snapshot.walk import Reach, inspect

_OF_A_MODEL = (PeakRole.WEIGHTS, PeakRole.GRADIENTS, PeakRole.OPTIMISER_STATE, PeakRole.ACTIVATIONS)
_MOST_OUTPUTS = 16  # of a model, in a tuple or a dict


class Gathering:
    """The gathering for one failure. It refers to the user's objects."""

    def __init__(self, ownership: Ownership, failure: Failure) -> None:
        self._ownership = ownership
        self._failure = failure
        self._library = failure.library
        self._frames = failure.frames
        innermost_first = reversed(self._frames)
        self._stack = tuple((frame.code.co_filename, frame.line, frame.code.co_name) for frame in innermost_first)
        describer = self._library.describer
        values = [value for frame in self._frames for value in frame.variables.values()]
        self._loop = describer.loop_of(self._stack, values) if describer else Loop()
        self._sorting = Sorting(ownership, failure, self._loop)
        self._alive = self._sorting.allocations()
        self._unlisted = [Allocation(0, 0, failure.unlisted_bytes, PeakRole.UNNAMED), *self._sorting.leftovers]

    def facts(self, room_bytes: int | None, request: Request) -> Facts:
        library = self._library
        facts = Facts(library.name, (), room_bytes, is_complete=False, request=request, loop=self._loop)
        if library.training and library.describer and not self._ownership.threads:
            of_a_model = self._of_a_move(facts, library.training, library.describer)
            of_a_model = of_a_model or self._of_a_step(facts, library.training, library.describer)
            if of_a_model:
                return of_a_model
        return replace(facts, allocations=self._of_unknown_work())

    def _request_and_gone(self) -> tuple[Allocation, Allocation]:
        """Gives the request, and what has gone since."""
        failure = self._failure
        describer = self._library.describer
        use = describer.use_of(self._frames, failure.array) if describer and failure.array else Use.NONE
        holder = self._library.allocator.compiled_function(failure.size)
        if holder:
            use = Use.COMPILED
        elif self._loop.is_loading:
            use = Use.SECOND_WEIGHTS
        request = Allocation(0, 0, failure.size, PeakRole.TEMPORARIES, use, holder, failure.array, is_new=True)
        return request, request._replace(size=self._sorting.gone_bytes, array=None)

    def _of_unknown_work(self) -> list[Allocation]:
        """Guesses that it needs as much again as it has made, since it was probably not about to finish."""
        request, gone = self._request_and_gone()
        alive = [*self._alive.values(), gone]
        made = [allocation for allocation in alive if allocation.use in UNBOUNDED]
        made = made or [allocation for allocation in alive if allocation.is_new and not _is_global(allocation)]
        guesses = [allocation._replace(is_guess=True) for allocation in made]
        return [*self._unlisted, *alive, request, *guesses]

    def _setup_with(self, training: Training, module: object) -> Setup | None:
        return find_setup(self._ownership, self._library, lambda _, model: training.path_to(model, module) is not None)

    def _of_a_move(self, facts: Facts, training: Training, describer: Describer) -> Facts | None:
        """Gives the facts if a model was on its way to the GPU."""
        module = describer.moving_model(self._frames)
        setup = None if module is None else self._setup_with(training, module)
        if setup is None:
            return None
        spans = inspect(self._library, describer.weights_of(setup.module), thorough=False).spans
        arrived = self._alive.keys() & self._ownership.allocations.ids_of_spans(spans)
        if sum(self._alive[key].size for key in arrived) >= setup.model.weights_bytes:
            return None
        weights = Allocation(0, 0, setup.model.weights_bytes, PeakRole.WEIGHTS, holder=setup.model.name, is_new=True)
        others = [allocation for key, allocation in self._alive.items() if key not in arrived]
        # Another model's weights are no part of this one's need.
        others = [other._replace(role=PeakRole.VARIABLES) if other.role in _OF_A_MODEL else other for other in others]
        return replace(facts, allocations=[*self._unlisted, *others, weights], model=setup.model)

    def _graph(self, describer: Describer, trained: frozenset[int]) -> SavedGraph:
        """Reads the graph of the pass that failed, without those that a loop has collected."""
        cell = self._sorting.cell
        values = []
        for frame in self._frames:
            values += [
                value for name, value in frame.variables.items() if holder_name(name, frame) not in cell.added_to
            ]
        for root in self._ownership.roots.entries:
            if root.kind == Kind.VARIABLE and root.name in cell.assigned - cell.added_to:
                values.append(root.values[0])
        return describer.read_graph(_with_parts(values), trained)

    def _carrier(self, describer: Describer) -> str:
        """Names a variable that takes its graph from one pass of a loop into the next."""
        roots = self._ownership.roots.entries
        variables = {root.name: root.values[0] for root in roots if root.kind == Kind.VARIABLE}
        for frame, writes in self._sorting.writes:
            for name in sorted(writes.carried):
                value = frame.variables.get(name, variables.get(name))
                if describer.read_graph(_with_parts([value]), ()).arrays:
                    return holder_name(name, frame)
        return ""

    def _find_setup(self, training: Training, describer: Describer, graph: SavedGraph, phase: Phase) -> Setup | None:
        running = describer.running_model(self._frames)
        if running is not None:
            return self._setup_with(training, running)
        ids = graph.weight_ids
        if phase is Phase.OPTIMISER:
            ids = frozenset(map(id, training.weights_in([frame.variables.get("self") for frame in self._frames])))

        def count_weights(_: str, model: object) -> int:
            return len(ids.intersection(map(id, describer.weights_of(model))))

        return find_setup(self._ownership, self._library, count_weights)

    def _will_run_backward(self, setup: Setup, phase: Phase, builds_graph: bool) -> bool:
        if phase in (Phase.BACKWARD, Phase.OPTIMISER):
            return True
        if not builds_graph or self._loop.is_evaluating or self._loop.is_generating:
            return False
        callers = [writes for frame, writes in self._sorting.writes if frame.code.co_name != "forward"]
        if any(writes.leads_to_backward for writes in callers):
            return True
        if setup.model.is_in_eval_mode and not setup.model.has_checkpointing:
            return False
        return setup.optimiser is not None or any(writes.mentions_backward for writes in callers)

    def _trains_another(self, setup: Setup) -> bool:
        """Says whether the failed code names a model that an optimiser updates. It may not have run yet."""
        names = {name for frame, _ in self._sorting.writes for name in (*frame.code.co_names, *frame.variables)}
        named = [model for name, model in setup.models.items() if name.partition(" in ")[0] in names]
        return any(not setup.trained.isdisjoint(map(id, setup.describer.weights_of(model))) for model in named)

    def _caller(self) -> str:
        """Names the user's innermost function that is outside the model."""
        outside = takewhile(lambda frame: frame.code.co_name != "forward", self._frames)
        names = [frame.code.co_name for frame in outside if is_users_file(frame.code.co_filename)]
        return names[-1] if names and names[-1].isidentifier() else ""

    def _of_a_step(self, facts: Facts, training: Training, describer: Describer) -> Facts | None:
        """Gives the facts if a model was running or being trained."""
        phase = training.purpose_of(self._stack)[0].phase or Phase.FORWARD
        graph = self._graph(describer, trained_ids(self._ownership, training))
        setup = self._find_setup(training, describer, graph, phase)
        if setup is None:
            return None
        model = setup.model
        position = describer.position(self._frames, setup.module)
        is_compiled = any("_aot_autograd" in filename for filename, _, _ in self._stack)
        # Compiled code joins the graph only at its end, and its frames do not show how far it has come.
        is_recorded = is_compiled and any(function == "apply" for _, _, function in self._stack)
        if is_recorded and phase is Phase.FORWARD:
            position = position._replace(progress=0.5)
        builds_graph = bool(graph.weight_ids) or is_recorded
        loop = replace(
            self._loop,
            batch_size=position.batch_size or (None if model.has_sequence_first else graph.batch_size),
            has_backward=self._will_run_backward(setup, phase, builds_graph),
            builds_graph=builds_graph,
            is_recomputing=self._loop.is_recomputing or model.recomputes,
            caller=self._caller(),
        )
        step = FailedStep(model, setup.optimiser, loop, phase, position, setup.missing_state_bytes)
        step.lasting += self._unlisted
        step.passing += self._request_and_gone()
        step.is_compiled = is_compiled
        step.follows_another = not graph.weight_ids.issubset(map(id, describer.weights_of(setup.module)))
        if not setup.trained.isdisjoint(graph.weight_ids) or (phase is Phase.FORWARD and self._trains_another(setup)):
            step.untrained = describer.untrained_modules(setup.models, _untrained_ids(setup, graph))
        self._divide(step, describer, graph)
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
            model=model,
            optimiser=setup.optimiser,
            loop=loop,
            used_positions=position.inputs.shape[1] if position.inputs and has_tokens else None,
        )

    def _in_caches(self, describer: Describer) -> set[AllocationId]:
        walker = self._ownership.walker(Reach.DATA, stop_at_variables=False)
        spans = walker.walk(describer.caches(self._frames)).spans
        return set(self._ownership.allocations.ids_of_spans(spans))

    def _divide(self, step: FailedStep, describer: Describer, graph: SavedGraph) -> None:
        """Puts each allocation in its part of the step."""
        saved = {id_of(address): array for address, array in graph.arrays.items()}
        cached = set() if step.loop.builds_graph else self._in_caches(describer)
        outer_functions = {frame.code.co_name for frame, _ in self._sorting.writes} - {"forward"}
        carrier = self._carrier(describer)
        for key, allocation in self._alive.items():
            role = allocation.role
            is_of_call = self._sorting.is_of_call(key)
            has_no_fault = allocation.use in (Use.NONE, Use.KEPT_GRAPH, Use.MOVABLE)
            is_ordinary = has_no_fault and (allocation.is_new or is_of_call)
            is_saved = key in saved and (is_ordinary or role is PeakRole.ACTIVATIONS)
            if role is PeakRole.GRADIENTS and allocation.use is Use.NONE:
                step.gradients.append(allocation)
            elif is_saved and carrier:
                step.lasting += _with_more_growth(allocation._replace(use=Use.KEPT_GRAPH, holder=carrier))
            elif is_saved:
                step.saved.append(_as_saved(allocation, saved[key], step.untrained))
            elif role is PeakRole.ACTIVATIONS and allocation.use is Use.NONE:
                step.saved.append(allocation._replace(holder=""))
            elif key in cached and role is PeakRole.VARIABLES:
                step.cache.append(allocation._replace(use=Use.NONE))
            elif is_of_call and is_ordinary and role is PeakRole.VARIABLES:
                use = describer.use_of(self._frames, allocation.array) if allocation.array else Use.NONE
                if use is Use.NONE and allocation.holder.partition(" in ")[2] in outer_functions:
                    step.lasting.append(allocation)
                elif step.is_compiled and step.loop.builds_graph:
                    step.saved.append(allocation._replace(holder="", use=use))
                else:
                    step.passing.append(allocation._replace(role=PeakRole.TEMPORARIES, use=use))
            else:
                step.lasting += _with_more_growth(allocation)


def _untrained_ids(setup: Setup, graph: SavedGraph) -> frozenset[int]:
    """Gives the weights that no optimiser has, of the models that the graph has reached."""
    weights = (frozenset(map(id, setup.describer.weights_of(model))) for model in setup.models.values())
    return frozenset().union(*(ids for ids in weights if ids & graph.weight_ids)) - setup.trained


def _as_saved(allocation: Allocation, saved: SavedArray, untrained: str) -> Allocation:
    is_needless = saved.is_needless and bool(untrained)
    return allocation._replace(
        use=saved.use,
        array=saved.array,
        autocast_share=saved.autocast_share,
        holder=untrained if is_needless else "",
        is_needless=is_needless,
    )


def _with_parts(values: Sequence[Any]) -> Iterator[Any]:
    """Also gives what short tuples and dicts hold, since a model's output is often one."""
    for value in values:
        yield value
        if type(value) is tuple and len(value) < _MOST_OUTPUTS:
            yield from value
        elif issubclass(type(value), dict) and dict.__len__(value) < _MOST_OUTPUTS:
            yield from dict.values(value)


def _with_more_growth(allocation: Allocation) -> list[Allocation]:
    return [allocation, allocation._replace(is_guess=True)] if allocation.use in UNBOUNDED else [allocation]


def _is_global(allocation: Allocation) -> bool:
    return allocation.holder.isidentifier() and allocation.use is not Use.COMPILED
