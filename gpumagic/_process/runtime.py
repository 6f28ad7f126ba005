"""All that measuring and reclaiming work on, and the little that they remember."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

from gpumagic._core.errors import BadArgument
from gpumagic._device.protocols import Driver, GpuMonitor, Unavailable
from gpumagic._heap.objects import collector_paused
from gpumagic._libraries.moving import HostBlock
from gpumagic._libraries.protocol import Libraries, Library
from gpumagic._libraries.spilling import Spilling
from gpumagic._process.history import Log
from gpumagic._records.devices import Child, Gpu

if TYPE_CHECKING:
    from gpumagic._records.ledger import Ledger


@dataclass
class Settings:
    """The limits that `%config GpuMagics` sets."""

    top: int = 10
    walk_limit: int = 1_000_000
    sample_interval: float = 0.02
    history_length: int = 1000
    explain_oom: bool = True

    def top_or_default(self, top: int | None) -> int:
        if top is not None and (isinstance(top, bool) or not isinstance(top, int) or top < 0):
            raise BadArgument(f"top must be a whole number, 0 or more, not {top!r}")
        return self.top if top is None else top


Progress = Callable[[str], None]


def no_progress(text: str) -> None:
    """Does nothing, as the `Progress` of a task that no one watches."""


class Suspension(Protocol):
    """The process's GPU data is in host RAM, and must come back before anything uses the GPU."""

    note: str  # says how things stand
    ledgers: Sequence["Ledger"] = ()  # from just before parking
    children: Sequence[Child] = ()  # likewise
    is_data_lost: bool = False  # the GPU cannot be used again
    has_rescued_values: bool = False  # from the safety copy, so host code can read them

    def end(self, progress: Progress) -> None:
        """Brings the data back. If that raises, the suspension goes on, and it can be tried again."""

    def before_gpu_use(self, callback: Callable[[], None]) -> AbstractContextManager[object]:
        """Gives a context in which this thread calls `callback` before it uses the GPU, as a library's does."""
        return nullcontext()

    def cover_new_handlers(self) -> None:
        """Makes the signal handlers that were installed since it began end it first, as the older ones do."""
        return

    def finish_if_restored(self) -> bool:
        """Ends the suspension if something else has brought the data back, and says whether it has."""


@dataclass(eq=False)
class Runtime:
    """This process's GPU monitor, driver and libraries, and what gpumagic remembers of them."""

    gpu_monitor: GpuMonitor
    driver: Driver
    libraries: Libraries
    settings: Settings = field(default_factory=Settings)
    # For each device, the rising stack limits that led to the present one.
    stack_limits: dict[int, list[int]] = field(default_factory=dict)
    # The ids of the blocks of a workspace's size for which a search has found no array.
    known_workspaces: set[int] = field(default_factory=set)
    # The handles of the loaded modules whose device globals a refusal has named.
    refused_modules: set[int] = field(default_factory=set)
    offloaded: WeakValueDictionary[int, HostBlock] = field(default_factory=WeakValueDictionary)  # by address
    # The optimisers whose state is to be offloaded when it is made, each with the function that calls that off.
    awaited_states: WeakKeyDictionary[object, Callable[[], None]] = field(default_factory=WeakKeyDictionary)
    spilling: Spilling | None = None  # while it is on
    is_spilling_paused: bool = False
    failed_block: tuple[int, int] | None = None  # the id of the error that left a block of spilling, and its reserve
    had_error_at_start: bool = False  # of the running cell
    live_at_start: dict[int, int] = field(default_factory=dict)  # of the running cell, by device
    log: Log = field(default_factory=Log)
    # CUPTI calls Python while PyTorch's allocator is locked. A thread that waited for that lock, holding
    # the GIL, would freeze the process, so meanwhile no other thread may read the pools.
    tracing_natively: bool = False
    has_traced_natively: bool = False
    suspension: Suspension | None = None
    # Held while data moves or a context goes, and by any thread that asks the driver beside the cell.
    exclusive: threading.RLock = field(default_factory=threading.RLock)
    # Held while tracers are emptied or a suspension begins. They would overflow while a slow driver holds `exclusive`.
    tracer_lock: threading.RLock = field(default_factory=threading.RLock)

    def sparing_captures(self) -> AbstractContextManager[None]:
        """Gives a context in which our calls do not break a CUDA graph's capture. With no library there is none."""
        return self.driver.sparing_captures() if self.libraries() else nullcontext()

    @contextmanager
    def looking(self) -> Iterator[None]:
        """Pauses the collector and spares captures, for a walk.

        A walk may come to hold the last reference to what another thread drops meanwhile.
        """
        with self.sparing_captures(), collector_paused():
            yield

    def hosts(self) -> dict[int, HostBlock]:
        """Gives the blocks that are in host RAM, offloaded or spilled, by address."""
        offloaded = (reference() for reference in self.offloaded.valuerefs()) if self.offloaded else ()
        hosts = {host.address: host for host in offloaded if host}
        for library in self.libraries():
            hosts.update(library.spiller.hosts())
        return hosts

    def offloaded_from(self, ordinal: int) -> dict[int, int]:
        """Gives the sizes of a device's blocks in host RAM, by address."""
        return {address: host.size for address, host in self.hosts().items() if host.ordinal == ordinal}

    def offloaded_bytes(self) -> int:
        return sum(host.size for host in self.hosts().values())

    def spilled_bytes(self) -> int:
        return sum(host.size for host in self.hosts().values() if host.is_spilled)

    def note_stack_limit(self, ordinal: int, limit: int) -> None:
        lower = [seen for seen in self.stack_limits.get(ordinal, ()) if seen < limit]
        self.stack_limits[ordinal] = [*lower, limit]


class _Nothing(Libraries):
    """Stands for the GPU monitor, the driver and the libraries. What else they have needs a GPU or a context."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def gpus(self) -> Sequence[Gpu]:
        raise Unavailable(self._reason)

    def memory(self, gpu: Gpu) -> None:
        return None

    def close(self) -> None:
        return

    def contexts(self) -> Mapping[int, Gpu]:
        return {}

    def __call__(self) -> Sequence[Library]:
        return ()


def begin_suspension(runtime: Runtime, suspension: Suspension, reason: str) -> Callable[[], None]:
    """Takes the GPU away from the runtime, and returns the function that gives it back."""
    real = replace(runtime)
    nothing = _Nothing(reason)
    with runtime.tracer_lock:
        runtime.suspension = suspension
    runtime.gpu_monitor, runtime.driver, runtime.libraries = cast(GpuMonitor, nothing), cast(Driver, nothing), nothing

    def end() -> None:
        runtime.gpu_monitor, runtime.driver, runtime.libraries = real.gpu_monitor, real.driver, real.libraries
        runtime.suspension = None

    return end
