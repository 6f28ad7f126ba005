"""What gpumagic asks of an array library that allocates in host RAM when the GPU is full."""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumagic._core.interrupts import holds_interrupts
from gpumagic._device import host
from gpumagic._device.protocols import CudaError, Driver, HostPages
from gpumagic._libraries.moving import ALIGNMENT, LEAST_ALONE, MOST_SHARED, HostBlock

# Left free on a full GPU. cuBLAS, cuFFT, cuDNN and CUDA kernels that load late allocate outside the pools.
HEADROOM = 256 * 2**20
# Of the host RAM that is left, by default and at most. Pinned memory cannot be swapped out or reclaimed.
USUAL_SHARE, LARGEST_SHARE = 0.25, 0.5
FIRST_TORCH_TO_SPILL = (2, 11)  # before it, PyTorch goes on trying a pool that has been deleted


@dataclass(eq=False)
class Spilling:
    """The state of spilling, from when it is turned on until it is turned off."""

    size: int  # the most host RAM that one library may take
    driver: Driver
    offloaded: MutableMapping[int, HostBlock]
    is_gpu_shared: Callable[[], bool]  # says whether another thread may be using the GPU
    patches: ExitStack = field(default_factory=ExitStack)  # undone when it is turned off
    step_listeners: list[Callable[[object], None]] = field(default_factory=list)  # each is given the optimiser
    watch: object = None  # what follows it just now
    # The room on the GPU and the bytes in host RAM when arrays last stayed there, so that no cell repeats that in vain.
    last_return: tuple[int, int] | None = None

    def map_host(self, ordinal: int, size: int) -> HostPages | None:
        """Maps host RAM for the GPU, unless that would take more than half of what the machine has left."""
        if size > host.available_bytes() * LARGEST_SHARE:
            return None
        try:
            return self.driver.map_host(ordinal, [size], lambda: None)[0]
        except (CudaError, OSError):
            return None


class Usage(NamedTuple):
    """What a library has had in host RAM for one device, since the last reading."""

    ordinal: int
    spilled_bytes: int  # the most at once
    needed_bytes: int  # the most that was live, there and on the GPU together
    room_bytes: int  # what it could have of the GPU
    is_new: bool  # it has allocated in host RAM, and did not only work beside what was there


class Spiller:
    """The part that lets a library allocate in host RAM. The default is for one that cannot."""

    def obstacle(self) -> str:
        """Says why its allocations cannot spill, or nothing."""
        return "its allocator has no way to use host RAM"

    def most_bytes(self) -> int | None:
        """Gives the largest reserve that it can use, if the user's limit on its pool bounds that."""
        return None

    def start(self, spilling: Spilling) -> None:
        """Makes its allocations spill from now on, without starting CUDA. It is called again before each cell."""

    def stop(self) -> None:
        """Ends that until the next start. What has spilled stays where it is."""

    def can_shrink(self) -> bool:
        """Says whether it could return more host RAM if it may remap it."""
        return False

    def give_back(self, *, may_remap: bool) -> None:
        """Returns the host RAM that it does not need. With `may_remap`, the GPU is idle and no thread uses it."""

    def hosts(self) -> Mapping[int, HostBlock]:
        """Gives, by address, what has spilled and is not among the runtime's offloaded blocks."""
        return {}

    def held_bytes(self) -> int:
        """Says how much host RAM it has taken."""
        return 0

    def restart_peak(self) -> None:
        """Makes the next readings forget the earlier peak. Only the thread that runs the user's code calls it."""

    def usage(self) -> Sequence[Usage]:
        """Reads the devices for which it has used host RAM, cheaply and from any thread."""
        return ()

    def keep_room(self) -> None:
        """Keeps `HEADROOM` free on each GPU. It is called every few milliseconds while code runs, from any thread."""

    def why_failed(self) -> str:
        """Says why its last failed allocation could not spill, or nothing if the reserve was full."""
        return ""


@dataclass(eq=False)
class _Region(HostPages):
    """Pages that blocks are cut from, one after the other."""

    pages: HostPages
    size: int
    key: Hashable  # the device and the stream, since only the same stream may reuse memory without waiting
    end: int = 0
    users: int = 0
    gaps: dict[int, list[int]] = field(default_factory=dict)  # the offsets of freed blocks, by their size

    def __post_init__(self) -> None:
        self.address = self.pages.address
        self.host_address = self.pages.host_address

    def contents(self) -> memoryview:
        return self.pages.contents()

    def has_room(self, size: int) -> bool:
        if size < LEAST_ALONE:
            return self.size == MOST_SHARED and (self.end + size <= self.size or bool(self.gaps.get(size)))
        return not self.users and size <= self.size <= 2 * size

    def take(self, size: int) -> int:
        """Gives the offset of a new block."""
        self.users += 1
        if self.gaps.get(size):
            return self.gaps[size].pop()
        self.end += size
        return self.end - size

    def take_back(self, offset: int, size: int) -> None:
        self.users -= 1
        self.gaps.setdefault(size, []).append(offset)
        if not self.users:
            self.end = 0
            self.gaps = {}


class _Entry(NamedTuple):
    ordinal: int
    address: int
    size: int
    region: weakref.ref[_Region]


class HostPool:
    """Blocks in host RAM, for a library that calls Python when it allocates. They are offloaded blocks.

    A freed block is only queued, since Python code in a destructor would lose an interrupt.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[int, int, int], None]] = []  # each is told a device, an address and a change
        self.entries: dict[weakref.ref[HostBlock], _Entry] = {}  # empty if no block is alive
        self._freed: deque[weakref.ref[HostBlock]] = deque()
        self._live_bytes = Counter[int]()
        self._regions = weakref.WeakSet[_Region]()
        self._reusable: list[_Region] = []
        self._lock = threading.RLock()

    def live_bytes(self, ordinal: int) -> int:
        self.note_frees()
        return self._live_bytes[ordinal]

    def held_bytes(self) -> int:
        with self._lock:
            return sum(region.size for region in self._regions)

    def note_frees(self) -> None:
        if self._freed:
            self._take_freed()

    @holds_interrupts
    def _take_freed(self) -> None:
        with self._lock:
            while self._freed:
                entry = self.entries.pop(self._freed.popleft())
                region = entry.region()
                if region:
                    region.take_back(entry.address - region.address, entry.size)
                self._tell(entry.ordinal, entry.address, -entry.size)

    def _tell(self, ordinal: int, address: int, delta: int) -> None:
        self._live_bytes[ordinal] += delta
        for listener in list(self.listeners):
            listener(ordinal, address, delta)

    @holds_interrupts
    def allocate(self, spilling: Spilling, ordinal: int, stream: Hashable, size: int) -> HostBlock | None:
        """Gives a new block, or None if the reserve has no room for it."""
        size += -size % ALIGNMENT
        with self._lock:
            self.note_frees()
            region = self._region_for(spilling, ordinal, (ordinal, stream), size)
            if region is None:
                return None
            block = HostBlock(ordinal, region, region.take(size), size, is_spilled=True)
            self.entries[weakref.ref(block, self._freed.append)] = _Entry(
                ordinal, block.address, size, weakref.ref(region)
            )
            spilling.offloaded[block.address] = block
            self._tell(ordinal, block.address, size)
            return block

    def _region_for(self, spilling: Spilling, ordinal: int, key: Hashable, size: int) -> _Region | None:
        fitting = [region for region in self._reusable if region.key == key and region.has_room(size)]
        if fitting:
            return min(fitting, key=lambda region: region.size)
        size = MOST_SHARED if size < LEAST_ALONE else size
        if self.held_bytes() + size > spilling.size:
            self._reusable = [region for region in self._reusable if region.users]
        if self.held_bytes() + size > spilling.size:
            return None
        pages = spilling.map_host(ordinal, size)
        if pages is None:
            return None
        region = _Region(pages, size, key)
        self._regions.add(region)
        self._reusable.append(region)
        return region

    def give_back(self) -> None:
        """Returns the unused pages, and lets the others go with their blocks."""
        with self._lock:
            self._reusable = []


class PoolSpiller(Spiller):
    """A `Spiller` that takes host RAM as it needs it, from a `HostPool`."""

    def __init__(self, pool: HostPool) -> None:
        self.pool = pool
        self._usages: dict[int, Usage] = {}

    def obstacle(self) -> str:
        return ""

    def give_back(self, *, may_remap: bool) -> None:
        self.pool.give_back()

    def held_bytes(self) -> int:
        return self.pool.held_bytes()

    def note_allocation(self, ordinal: int, gpu_bytes: int, room_bytes: int, *, is_new: bool) -> None:
        """Notes an allocation while something is in host RAM. `gpu_bytes` are live on the GPU."""
        spilled = self.pool.live_bytes(ordinal)
        old = self._usages.get(ordinal, Usage(ordinal, 0, 0, 0, False))
        needed = max(old.needed_bytes, gpu_bytes + spilled)
        self._usages[ordinal] = Usage(
            ordinal, max(old.spilled_bytes, spilled), needed, room_bytes, old.is_new or is_new
        )

    def restart_peak(self) -> None:
        self._usages = {}

    def usage(self) -> Sequence[Usage]:
        usages, self._usages = self._usages, {}
        return [usage for usage in list(usages.values()) if usage.spilled_bytes]
