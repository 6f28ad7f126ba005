"""Runs the libraries' tracers for the length of a cell, and feeds what they record to a replay for each GPU."""

from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial

from gpumagic._core.errors import warn_on_fault
from gpumagic._diagnosis.diagnose import conclude
from gpumagic._heap.objects import collector_paused
from gpumagic._libraries.describing import SavedGraph
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.tracing import ModuleName, Tracer, in_order
from gpumagic._process.runtime import Runtime
from gpumagic._process.sites import Source
from gpumagic._profile.breakdown.facts import Traced, facts_of_peak, with_growth
from gpumagic._profile.breakdown.growth import accumulations
from gpumagic._profile.breakdown.origins import ModuleOf, Origin, Origins
from gpumagic._profile.breakdown.replay import Replay
from gpumagic._profile.breakdown.summary import arrays_at_peak, summarise, with_size
from gpumagic._profile.capacity import capacity, stuck_bytes
from gpumagic._profile.peaks import is_within_rounding
from gpumagic._profile.sampler import draining
from gpumagic._records.diagnosis import BUDGET, Need
from gpumagic._records.facts import Allocation, Facts, Use
from gpumagic._records.kinds import PeakRole
from gpumagic._records.messages import Message
from gpumagic._records.report import Accumulation, Breakdown, GpuReport
from gpumagic._snapshot.counters import GpuCounters, ProcessCounters
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.roles import held_on
from gpumagic._snapshot.take import RawSnapshot
from gpumagic._snapshot.training import find_setup, models_of, trained_ids, trainers
from gpumagic._wording import report_notes


class PeakTrace:
    """What `--peak` adds to a measurement. Its methods are called in the order in which they stand."""

    def __init__(self, runtime: Runtime, source: Source, budget: int | None) -> None:
        self._runtime = runtime
        self._budget = budget
        self._trained: dict[str, frozenset[int]] = {}  # by library
        self._graph = SavedGraph()
        self._node_counts: dict[str, int] = {}
        self._facts: dict[str, Facts] = {}  # by UUID
        self._origins = Origins(source)
        self._before = ProcessCounters(())
        self._tracers: list[tuple[Library, Tracer]] = []
        self._replays: dict[int, Replay] = {}
        self._running = ExitStack()
        self._tracing = ExitStack()
        self._has_failed = False
        self._breakdowns: dict[str, tuple[Breakdown, bool]] = {}  # by UUID, with whether it saw every allocation
        self.notes: list[Message] = []

    def read_start(self, ownership: Ownership, snapshot: RawSnapshot) -> None:
        self._before = snapshot.counters
        self._trained = {library.name: trained_ids(ownership, training) for library, training in trainers(ownership)}
        for ledger in snapshot.ledgers:
            ordinal = ledger.gpu.cuda_index
            if ordinal is not None:
                self._replays[ordinal] = Replay(self._origins, ledger.needed_bytes, held_on(ownership, ordinal))

    def start(self) -> None:
        self._running.push(self._tracing)
        self._running.callback(self._replay, only_if_filling=False)
        for library in self._runtime.libraries():
            self._trace(library)
        self._running.enter_context(self._runtime.libraries.on_import(self._trace))
        self._running.enter_context(draining(self._runtime, partial(self._replay, only_if_filling=True)))

    def _trace(self, library: Library) -> None:
        tracer = library.allocator.trace()
        if tracer:
            self._tracing.callback(tracer.stop)
            self._tracers.append((library, tracer))
        if tracer and library.describer:
            with warn_on_fault("watch the autograd graphs"):
                self._node_counts[library.name] = library.describer.node_count()
                trained = self._trained.get(library.name, frozenset())
                self._tracing.enter_context(library.describer.watching_graphs(trained, self._note_graph))

    def _note_graph(self, graph: SavedGraph) -> None:
        self._graph = graph

    def _replay(self, only_if_filling: bool) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        with warn_on_fault("follow the allocations"):
            if not only_if_filling or any(tracer.is_filling() for _, tracer in self._tracers):
                # A reading makes several objects for each event, and none of them is in a cycle.
                with nullcontext() if only_if_filling else collector_paused():
                    self._feed_replays()
            self._has_failed = False

    def _feed_replays(self) -> None:
        taken = [tracer.take(partial(self._origins.of, library)) for library, tracer in self._tracers]
        for ordinal in set().union(*taken):
            events = in_order(by_device.get(ordinal, ()) for by_device in taken)
            if events:
                self._replays.setdefault(ordinal, Replay(self._origins, 0, {})).feed(events)

    def stop(self) -> None:
        self._running.close()

    def read_end(self, ownership: Ownership, snapshot: RawSnapshot) -> None:
        with warn_on_fault("say what the peak was made of"), collector_paused():
            namers = [training.module_namer(models_of(ownership, training)) for _, training in trainers(ownership)]

            @cache
            def module_of(origin: Origin) -> ModuleName | None:
                return next(filter(None, (namer(origin.stack) for namer in namers)), None)

            for counters, ledger in zip(snapshot.counters.gpus, snapshot.ledgers, strict=True):
                ordinal = ledger.gpu.cuda_index
                if ordinal is None or not self._can_explain(counters):
                    continue
                replay = self._replays.get(ordinal) or Replay(self._origins, 0, {})
                replay.close(held_on(ownership, ordinal))
                most = capacity(self._runtime, self._before.of(ledger.gpu), counters, ledger, stuck_bytes(ledger))
                room = most - replay.highest.level if most else most
                has_spilled = self._runtime.spilling is not None and room is not None and room < 0
                growth = list(accumulations(replay, ownership, room, module_of))
                breakdown = summarise(replay, module_of, growth)
                drift = abs(replay.level - ledger.needed_bytes)
                is_whole = not snapshot.uncounted and is_within_rounding(drift, breakdown.size_bytes)
                self._breakdowns[ledger.gpu.uuid] = breakdown, is_whole
                if any(label.origin and label.origin.purpose.is_compiled for label in replay.highest.sizes):
                    self.notes.append(report_notes.COMPILED_CODE)
                with warn_on_fault("look for remedies"):
                    facts = self._facts_of(ownership, replay, module_of, growth)
                    self._facts[ledger.gpu.uuid] = replace(facts, room_bytes=most) if has_spilled else facts

    def _facts_of(self, ownership: Ownership, replay: Replay, module_of: ModuleOf, growth: list[Accumulation]) -> Facts:
        sizes = Counter[str]()
        for lifetime in replay.lifetimes:
            module = module_of(lifetime.label.origin) if lifetime.label.origin else None
            if module:
                sizes[f"{module.name}."] += lifetime.size

        def has_run(library: Library, name: str, model: object) -> int:
            made = sum(size for module, size in sizes.items() if module.startswith(f"{name}."))
            if made or not (replay.steps and library.describer):
                return made
            # What a small batch makes in the modules may be too little to have been kept.
            weights = map(id, library.describer.weights_of(model))
            return len(self._trained.get(library.name, frozenset()).intersection(weights))

        setup = None
        has_made_nodes = False
        for library in ownership.libraries:
            setup = setup or find_setup(ownership, library, partial(has_run, library))
            if library.describer and library.name in self._node_counts:
                has_made_nodes |= library.describer.node_count() > self._node_counts[library.name]
        arrays = {key: array for _, tracer in self._tracers for key, array in tracer.arrays.items()}
        traced = Traced(replay.highest.level, self._graph, arrays, has_made_nodes, replay.has_recomputed, replay.steps)
        variables = [root.values[0] for root in ownership.roots.entries]
        facts = facts_of_peak(replay.lifetimes, traced, setup, module_of, variables)
        pool = max(ownership.pools.values(), key=lambda pool: pool.reserved_bytes, default=None)
        allocations = with_growth(facts.allocations, growth)
        can_offload = not ownership.threads
        return replace(facts, library=pool.library if pool else "", allocations=allocations, can_offload=can_offload)

    def _with_diagnosis(self, breakdown: Breakdown, facts: Facts | None, peak: int) -> Breakdown:
        rest = peak - breakdown.size_bytes
        names = (library.allocator.compiled_function(rest) for library in self._runtime.libraries() if rest * 4 > peak)
        compiled = next(filter(None, names), "")
        breakdown = with_size(breakdown, peak, compiled)
        if facts is None:
            return breakdown
        end = max(allocation.end for allocation in facts.allocations)
        more = Allocation(0, end, rest, PeakRole.UNNAMED)
        if compiled:
            more = Allocation(0, end, rest, PeakRole.TEMPORARIES, Use.COMPILED, compiled, is_new=True)
        room = facts.room_bytes if self._budget is None else self._budget
        facts = replace(facts, allocations=[*facts.allocations, more], room_bytes=room)
        # Each prediction copies the allocations, which would set off a collection of the whole heap.
        with warn_on_fault("look for remedies"), collector_paused():
            conclusion = conclude(facts)
            need = Need(peak, room, limit="" if self._budget is None else BUDGET)
            return replace(
                breakdown,
                advice=(*breakdown.advice, *conclusion.causes),
                arrays=arrays_at_peak(facts.allocations),
                remedies=conclusion.remedies,
                need=need if room is not None and peak > room else None,
            )
        return breakdown

    def _can_explain(self, counters: GpuCounters) -> bool:
        """Says whether a GPU's peak can be explained, and adds a note if not.

        It cannot if a library that has memory there lost track of it, since its frees are missing too.
        """
        lost = {library.name for library, tracer in self._tracers if self._has_failed or not tracer.is_complete}
        names = sorted(lost & {pool.library for pool in counters.pools if pool.reserved_bytes})
        if names:
            self.notes.append(report_notes.not_traced(libraries=names))
        return not names

    def with_breakdown(self, report: GpuReport) -> GpuReport:
        if report.gpu.uuid not in self._breakdowns:
            return report
        breakdown, is_whole = self._breakdowns[report.gpu.uuid]
        peak = max(report.peak_live_bytes, breakdown.size_bytes)
        is_whole = is_whole and is_within_rounding(peak - breakdown.size_bytes, peak)
        if not is_whole:
            self.notes.append(report_notes.not_traced(libraries=()))
        has_untraced = len(self._tracers) < len(self._runtime.libraries())
        method = report.peak_live_method
        bound = report.peak_bound_bytes
        if is_whole and not has_untraced:
            method = "exact"
            # A trace of no allocation says nothing about the libraries that have no tracer.
            if self._has_allocated:
                bound = peak
        return replace(
            report,
            breakdown=self._with_diagnosis(breakdown, self._facts.get(report.gpu.uuid), peak),
            peak_live_bytes=peak,
            peak_live_method=method,
            peak_bound_bytes=None if bound is None else max(bound, peak),
        )

    @property
    def _has_allocated(self) -> bool:
        return any(replay.count for replay in self._replays.values())
