"""Turns spilling on and off, and brings back what has spilled once there is room."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpumagic._core.errors import Refused, warn_on_fault
from gpumagic._core.interrupts import holds_interrupts, interrupts_held
from gpumagic._core.units import LEAST_RESERVE, format_size, format_size_to_type
from gpumagic._device import host
from gpumagic._freeing.checks import (
    clear_caches,
    libraries_with_graphs,
    refuse_beside,
    release_pools,
    require_working_cuda,
)
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.spilling import LARGEST_SHARE, USUAL_SHARE, Spilling
from gpumagic._moving.offload import OffloadRequest, room_to_return, run_offload
from gpumagic._process.runtime import Progress, Runtime
from gpumagic._process.threads import working_threads
from gpumagic._records.kinds import Kind
from gpumagic._records.moving import OffloadReport
from gpumagic._records.spill import Obstacle, SpillState
from gpumagic._snapshot.counters import read_counters

_MOST_BY_DEFAULT = 16 * 2**30
_WORTH_RETRYING = 16 * 2**20
_BACK = OffloadRequest(undo=True, only_spilled=True)


def _held_bytes(runtime: Runtime) -> int:
    return sum(library.spiller.held_bytes() for library in runtime.libraries())


def _bounds(runtime: Runtime, share: float) -> Iterator[tuple[int, str]]:
    """Gives each bound on the reserve, with its reason."""
    available = host.available_bytes() + _held_bytes(runtime)
    yield int(available * share), f"this process can have {format_size(available)} of host RAM, and half must stay free"
    for library in runtime.libraries():
        most = library.spiller.most_bytes()
        if most is not None:
            yield most, f"{library.name} counts it against the limit that you set, which cannot exceed the GPU's size"


def largest_reserve(runtime: Runtime) -> int:
    return min(_bounds(runtime, LARGEST_SHARE))[0]


def usual_reserve(runtime: Runtime) -> int:
    size = min(_MOST_BY_DEFAULT, min(_bounds(runtime, USUAL_SHARE))[0])
    return size - size % LEAST_RESERVE


def _require_fit(runtime: Runtime, size: int) -> None:
    most, reason = min(_bounds(runtime, LARGEST_SHARE))
    if size > most:
        instead = f"At most {format_size_to_type(most)} would fit" if most >= LEAST_RESERVE else "None would fit"
        raise Refused(f"A reserve of {format_size(size)} does not fit: {reason}. {instead}.")


def state_of(runtime: Runtime) -> SpillState:
    libraries = runtime.libraries()
    reasons = {library.name: library.spiller.obstacle() for library in libraries}
    obstacles = tuple(Obstacle(name, reason) for name, reason in reasons.items() if reason)
    size = runtime.spilling.size if runtime.spilling else 0
    return SpillState(size, _held_bytes(runtime), runtime.spilled_bytes(), obstacles)


@holds_interrupts
def turn_on(runtime: Runtime, size: int | None) -> SpillState:
    """Turns spilling on, or changes the reserve's size. It starts no CUDA context."""
    no_gpu_reason = read_counters(runtime).no_gpu_reason
    if no_gpu_reason and not runtime.suspension:
        return SpillState(0, 0, 0, no_gpu_reason=no_gpu_reason)
    require_working_cuda(runtime, wait=False)
    spilling = runtime.spilling
    if size is None:
        size = spilling.size if spilling else max(LEAST_RESERVE, usual_reserve(runtime))
    if not (spilling and size <= spilling.size):
        _require_fit(runtime, size)
    if spilling and size != spilling.size and _held_bytes(runtime):
        refuse_beside(working_threads(runtime), "change the reserve")
    if spilling is None:
        spilling = Spilling(size, runtime.driver, runtime.offloaded, lambda: bool(working_threads(runtime)))
        spilling.patches.enter_context(runtime.libraries.on_import(lambda library: _start(runtime, library)))
        runtime.spilling = spilling
    spilling.size = size
    start(runtime)
    return state_of(runtime)


def _start(runtime: Runtime, library: Library) -> None:
    if runtime.spilling and not runtime.is_spilling_paused:
        with warn_on_fault(f"let {library.name} spill"):
            library.spiller.start(runtime.spilling)


@holds_interrupts
def start(runtime: Runtime) -> None:
    """Makes each library ready to spill, if spilling is on. Call it before the user's code runs."""
    if runtime.spilling:
        with runtime.exclusive, runtime.sparing_captures():
            for library in runtime.libraries():
                _start(runtime, library)


@holds_interrupts
def stop(runtime: Runtime) -> None:
    """Ends spilling until the next start, and returns the unused reserve."""
    with runtime.exclusive:
        for library in runtime.libraries():
            library.spiller.stop()
    give_back(runtime)


@holds_interrupts
def give_back(runtime: Runtime) -> None:
    """Returns the host RAM that the libraries do not need."""
    spillers = [library.spiller for library in runtime.libraries() if library.spiller.held_bytes()]
    may_remap = any(spiller.can_shrink() for spiller in spillers) and _is_gpu_idle(runtime)
    with runtime.exclusive, runtime.sparing_captures():
        for spiller in spillers:
            spiller.give_back(may_remap=may_remap)


def _is_gpu_idle(runtime: Runtime) -> bool:
    with suppress(Refused):
        require_working_cuda(runtime, wait=True)
        return not working_threads(runtime)
    return False


@contextmanager
def paused(runtime: Runtime) -> Iterator[None]:
    """Keeps anything from spilling, for the length of a block."""
    was_paused = runtime.is_spilling_paused
    try:
        runtime.is_spilling_paused = True
        if runtime.spilling:
            stop(runtime)
        yield
    finally:
        runtime.is_spilling_paused = was_paused
        start(runtime)


def turn_off(runtime: Runtime, namespace: Namespace, progress: Progress) -> tuple[SpillState, OffloadReport | None]:
    """Turns spilling off. What cannot come back stays usable in host RAM."""
    spilling = runtime.spilling
    if spilling:
        with interrupts_held(), spilling.patches:
            runtime.spilling = None
            stop(runtime)
    moved = bring_back(runtime, namespace, progress)
    return state_of(runtime), moved


def bring_back(runtime: Runtime, namespace: Namespace, progress: Progress) -> OffloadReport | None:
    """Moves what has spilled to the GPU, as far as there is room and it may move. Gives None if it did not try."""
    try:
        if not (runtime.spilled_bytes() and _is_worth_trying(runtime)):
            return None
        require_working_cuda(runtime, wait=True)
        return _move_back(runtime, namespace, progress)
    except Refused:
        return None
    finally:
        give_back(runtime)


def _is_worth_trying(runtime: Runtime) -> bool:
    """Says whether the room or what has spilled has changed since the last try, which lists the whole heap."""
    room = room_to_return(runtime)
    smallest = min(block.size for block in runtime.hosts().values() if block.is_spilled)
    spilling = runtime.spilling
    if spilling and spilling.last_return:
        last_room, last_spilled = spilling.last_return
        if room < last_room + _WORTH_RETRYING and runtime.spilled_bytes() == last_spilled:
            return False
    return smallest <= room


def _move_back(runtime: Runtime, namespace: Namespace, progress: Progress) -> OffloadReport:
    try:
        if not (working_threads(runtime) or libraries_with_graphs(runtime)):
            for ordinal in runtime.driver.contexts():
                # A workspace may have spilled too, and a cache in pieces would keep the arrays out.
                clear_caches(runtime, ordinal, Kind.WORKSPACES)
                release_pools(runtime, ordinal)
        return run_offload(runtime, namespace, _BACK, progress)
    finally:
        if runtime.spilling:
            runtime.spilling.last_return = room_to_return(runtime), runtime.spilled_bytes()
