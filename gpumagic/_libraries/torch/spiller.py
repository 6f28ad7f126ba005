"""Lets PyTorch allocate in host RAM when the GPU is full: when it gets a reserve, and what it does with it."""

import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from inspect import unwrap
from typing import Any

from packaging.version import Version

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.interrupts import holds_interrupts
from gpumagic._core.patching import around_calls
from gpumagic._libraries.moving import HostBlock
from gpumagic._libraries.spilling import FIRST_TORCH_TO_SPILL, Spiller, Spilling, Usage
from gpumagic._libraries.torch.allocator import InHostRam, has_started, is_native, segments_of, why_uncounted
from gpumagic._libraries.torch.failures import Failure, FailureObserver
from gpumagic._libraries.torch.history import AllocatorHistory
from gpumagic._libraries.torch.limits import Limit, Limits
from gpumagic._libraries.torch.reserve import LEAST_SHARE, SEGMENT, Reserve, ReservedBlock
from gpumagic._libraries.torch.streams import OwnStreams
from gpumagic._libraries.torch.training import after_each_step
from gpumagic._libraries.torch.watch import PEAK_RESETS, PeakCounters

_BUSY_STREAM_BYTES = 128 * 2**20  # more than its workspaces
_LEAST_WEIGHT = 8  # a stream counts as having one part in so many of the memory, at least
_SECONDS_BETWEEN_CHECKS = 0.25
_SECONDS_BETWEEN_RELEASES = 1
# With a limit on splitting, PyTorch would not cut up the reserve.
_REPLACED_SETTINGS = re.compile(r"\b(expandable_segments|max_split_size_mb)\s*:\s*\w+\s*,?")

Place = tuple[int, int]  # a device, and the handle of a stream


@contextmanager
def _expandable_segments(torch: Any) -> Iterator[None]:
    """Turns expandable segments on.

    PyTorch tries the reserve before it empties its cache, so work would spill whenever the cache was in pieces.
    """
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    others = _REPLACED_SETTINGS.sub("", settings["PYTORCH_CUDA_ALLOC_CONF"]).strip(", ")
    ours = f"{others},expandable_segments:True".lstrip(",")
    torch._C._accelerator_setAllocatorSettings(ours)
    torch.cuda.empty_cache()
    try:
        yield
    finally:
        # The user may have chosen other settings since.
        if torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"] == ours:
            users = f"expandable_segments:{settings['expandable_segments']},{settings['PYTORCH_CUDA_ALLOC_CONF']}"
            torch._C._accelerator_setAllocatorSettings(users.rstrip(","))


@dataclass
class _Reading:
    """What one device's counters and reserves showed last."""

    blocks: Sequence[ReservedBlock] = ()
    excess_bytes: int = 0  # of the peak, above all that PyTorch has had of the GPU
    allocation_count: int = 0
    reserved_bytes: int = -1
    checked_at: float = 0
    released_at: float = 0
    should_have_fitted: bool = False


def _newly_used(before: Sequence[ReservedBlock], after: Sequence[ReservedBlock]) -> int:
    """Gives the size of the largest allocation that shows in the blocks and did not before, even if it has gone."""
    free = {(block.address, block.size) for block in before if block.is_free}
    new = set(after) - set(before)
    used = [block for block in new if block.is_live or (block.is_free and (block.address, block.size) in free)]
    return max((block.requested_bytes for block in used), default=0)


class TorchSpiller(Spiller):
    """The `Spiller` for PyTorch."""

    def __init__(self, torch: Any, peaks: PeakCounters, history: AllocatorHistory, failures: FailureObserver) -> None:
        self._torch = torch
        self._peaks = peaks
        self._history = history
        self._failures = failures
        self._spilling: Spilling | None = None
        self._set_up_for: Spilling | None = None
        self._reserves: list[Reserve] = []
        self._plan: tuple[object, ...] = ()  # what the open reserves were made for
        self._limits: Limits | None = None
        self._patches = ExitStack()  # for as long as there is a reserve
        self._failed_places: set[Place] = set()
        self._failure = ""
        self._readings: dict[int, _Reading] = {}
        self._unread: dict[int, Usage] = {}  # what was read before the peak was reset
        self._lock = threading.RLock()
        failures.listeners.append(self._note_failure)

    def obstacle(self) -> str:
        torch = self._torch
        if not torch.version.cuda:
            return ""
        if Version(torch.__version__).release < FIRST_TORCH_TO_SPILL:
            return f"this is version {torch.__version__}, and spilling needs 2.11 or later"
        if sys.platform != "linux":
            return "it can only on Linux"
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            return "it uses the async backend"
        if not is_native(torch):
            return "it uses a pluggable allocator, such as RMM's"
        return "its caching has been turned off" if why_uncounted(torch, ()) else ""

    def most_bytes(self) -> int | None:
        cuda = self._torch.cuda
        if not (self._torch.version.cuda and has_started(self._torch)) or self.obstacle():
            return None
        fraction = cuda.get_per_process_memory_fraction()
        return int((1 - fraction) * cuda.get_device_properties().total_memory) if fraction < 1 else None

    def start(self, spilling: Spilling) -> None:
        if not self._torch.version.cuda or self.obstacle():
            return
        self._spilling = spilling
        self._history.cancel_at_start(self._start_now)
        if has_started(self._torch):
            self._start_now()
        else:
            self._history.call_at_start(self._start_now)

    @holds_interrupts
    def _start_now(self) -> None:
        with self._lock:
            spilling = self._spilling
            if spilling is None or self.obstacle():
                return
            if self._set_up_for is not spilling:
                self._set_up_for = spilling
                self._failures.attach()
                spilling.patches.enter_context(_expandable_segments(self._torch))
                spilling.patches.enter_context(after_each_step(self._torch, spilling.step_listeners))
            self._open_reserves(spilling)
            for ordinal, limit in self._open_limits():
                self._empty_large_cache(ordinal, limit)
                limit.keep_room(self._reserved_bytes(ordinal))

    def _empty_large_cache(self, ordinal: int, limit: Limit) -> None:
        """Empties a cache that takes most of what the user's limit leaves, since a larger request would spill."""
        reserved = self._reserved_bytes(ordinal)
        live = self._counters(ordinal)["allocated_bytes"]["all"]["current"] - self.in_host_ram(ordinal).live_bytes
        if limit.users_bytes and reserved - live > limit.users_bytes - reserved:
            self._empty_cache()

    def _empty_cache(self) -> None:
        unwrap(self._torch._C._cuda_emptyCache)()

    def _counters(self, ordinal: int) -> Any:
        """Reads the counters as they are since the last restart of the peak, even while PyTorch starts."""
        return unwrap(self._torch._C._cuda_memoryStats)(ordinal)

    def _reserved_bytes(self, ordinal: int) -> int:
        host_bytes = sum(reserve.size for reserve in self._on(ordinal))
        return int(self._counters(ordinal)["reserved_bytes"]["all"]["current"]) - host_bytes

    def _on(self, ordinal: int) -> list[Reserve]:
        return [reserve for reserve in self._reserves if reserve.ordinal == ordinal]

    def _open_limits(self) -> list[tuple[int, Limit]]:
        limits = self._limits
        if limits is None:
            return []
        return [(reserve.ordinal, limits.on(reserve.ordinal)) for reserve in self._reserves if reserve.is_open]

    def _weights(self, spilling: Spilling) -> dict[Place, int]:
        """Gives the streams to cover, each with a number by which the reserve is divided among them."""
        cuda = self._torch.cuda
        sizes = Counter[Place]()
        for segment in segments_of(self._torch):
            if not any(segment["segment_pool_id"]):
                sizes[segment["device"], segment["stream"]] += segment["total_size"]
        ordinals = {ordinal for ordinal, _ in sizes} | {ordinal for ordinal, _ in self._failed_places}
        # With several GPUs, a context on one that the user will not use would waste its memory.
        if not ordinals and (cuda.device_count() == 1 or cuda.current_device() in spilling.driver.contexts()):
            ordinals = {cuda.current_device()}
        places = {(ordinal, cuda.default_stream(ordinal).cuda_stream) for ordinal in ordinals} | self._failed_places
        places |= {place for place, size in sizes.items() if size >= _BUSY_STREAM_BYTES}
        places |= {(reserve.ordinal, stream) for reserve in self._reserves for stream in reserve.streams}
        least = sizes.total() // _LEAST_WEIGHT + 1
        return {place: max(least, sizes[place]) for place in sorted(places)}

    def _open_reserves(self, spilling: Spilling) -> None:
        """Makes the reserves, or makes them again if the size, the streams or the limits have changed."""
        weights = self._weights(spilling)
        if not weights:
            return
        limits = self._limits or self._install(spilling)
        most = {ordinal: self._most_on(limits.on(ordinal), spilling.size) for ordinal, _ in weights}
        plan = (*weights, *most.items())
        # Meanwhile there is no reserve, which a thread at work may need.
        if self._open_limits() and (plan == self._plan or spilling.is_gpu_shared()):
            return
        self._close_reserves()
        self._plan = plan
        size = spilling.size - sum(host.size for host in self.hosts().values())
        for ordinal in most:
            own = {stream: weight for (device, stream), weight in weights.items() if device == ordinal}
            limit = limits.on(ordinal)
            share = size * sum(own.values()) // sum(weights.values())
            if limit.users_bytes is not None:
                share = min(share, limit.total_bytes - limit.users_bytes - limit.host_bytes - SEGMENT)
            self._open(spilling, ordinal, limit, {key: share * own[key] // sum(own.values()) for key in own})

    @staticmethod
    def _most_on(limit: Limit, size: int) -> int:
        return size if limit.users_bytes is None else min(size, limit.total_bytes - limit.users_bytes)

    def _open(self, spilling: Spilling, ordinal: int, limit: Limit, sizes: Mapping[int, int]) -> None:
        streams = OwnStreams(self._torch, ordinal, ())
        shares = {streams.with_handle(handle): size - size % SEGMENT for handle, size in sizes.items()}
        shares = {stream: size for stream, size in shares.items() if stream is not None and size >= LEAST_SHARE}
        if not shares:
            return
        # This makes the context, if there is none yet.
        self._torch.cuda.mem_get_info(ordinal)
        pages = spilling.map_host(ordinal, sum(shares.values()))
        # Pages can only be registered again, in parts, where their address on the GPU is the host's.
        if pages is None or pages.address != pages.host_address:
            return
        with limit.lifted(), self._peaks.leaving_out(ordinal):
            reserve = Reserve(self._torch, ordinal, pages, shares)
            self._reserves = [*self._reserves, reserve]
            limit.host_bytes += reserve.size
        self._readings[ordinal] = _Reading(self._large_blocks(ordinal), self._excess_bytes(ordinal, limit))

    def _install(self, spilling: Spilling) -> Limits:
        self._limits = Limits(self._torch, spilling.driver, self._after_new_limit)
        self._patches.enter_context(self._limits.installed())
        self._patches.enter_context(around_calls(self._torch._C, "_cuda_emptyCache", self._after_emptying))
        for name in PEAK_RESETS:
            self._patches.enter_context(around_calls(self._torch._C, name, self._across_reset))
        return self._limits

    @contextmanager
    def _across_reset(self, *_: object) -> Iterator[None]:
        """Reads the peak before it is lost, since it may be the only sign of a spill."""
        with self._lock:
            with warn_on_fault("follow the spilling"):
                self._unread |= {usage.ordinal: usage for usage in self._read() if usage.is_new}
            yield
            with warn_on_fault("follow the spilling"):
                for ordinal, limit in self._open_limits():
                    self._readings[ordinal].excess_bytes = self._excess_bytes(ordinal, limit)

    def _after_new_limit(self) -> None:
        with warn_on_fault("fit the reserve to the new limit"):
            self._start_now()

    @contextmanager
    def _after_emptying(self) -> Iterator[None]:
        yield
        with warn_on_fault("look after the reserve"):
            self.give_back(may_remap=False)
            self.keep_room()

    def stop(self) -> None:
        with self._lock:
            self._spilling = None
            self._history.cancel_at_start(self._start_now)
            self._close_reserves()

    def _close_reserves(self) -> None:
        for _, limit in self._open_limits():
            limit.stop_keeping_room()
        for reserve in self._reserves:
            reserve.close()
        self._plan = ()
        self.give_back(may_remap=False)

    @holds_interrupts
    def give_back(self, *, may_remap: bool) -> None:
        with self._lock:
            limits = self._limits
            if limits is None:
                return
            for reserve in self._reserves:
                if reserve.is_open:
                    continue
                reserve.give_back(may_remap=may_remap)
                if not reserve.held_bytes:
                    self._drop(reserve, limits.on(reserve.ordinal))
            if not (self._reserves or self._spilling):
                self._limits = None
                self._patches.close()

    def can_shrink(self) -> bool:
        return any(reserve.can_shrink() for reserve in self._reserves)

    def _drop(self, reserve: Reserve, limit: Limit) -> None:
        reserve.release()
        self._empty_cache()
        self._reserves = [other for other in self._reserves if other is not reserve]
        limit.host_bytes -= reserve.size
        limit.apply()

    def hosts(self) -> Mapping[int, HostBlock]:
        if not self._reserves:
            return {}
        with self._lock:
            return {host.address: host for reserve in self._reserves for host in reserve.hosts()}

    def held_bytes(self) -> int:
        return sum(reserve.held_bytes for reserve in self._reserves)

    def users_limit(self, ordinal: int) -> int | None:
        return self._limits.on(ordinal).users_bytes if self._limits else None

    def is_in_reserve(self, address: int) -> bool:
        return any(reserve.has(address) for reserve in self._reserves)

    def in_host_ram(self, ordinal: int) -> InHostRam:
        reserves = self._on(ordinal)
        limits = self._limits
        if not (reserves and limits):
            return InHostRam()
        live_bytes = sum(block.size for reserve in reserves for block in reserve.blocks() if block.is_live)
        pool_ids = [pool_id for reserve in reserves for pool_id in reserve.pool_ids]
        size = sum(reserve.size for reserve in reserves)
        return InHostRam(size, live_bytes, pool_ids, limits.on(ordinal).headroom_bytes)

    def _large_blocks(self, ordinal: int) -> list[ReservedBlock]:
        return [block for reserve in self._on(ordinal) for block in reserve.blocks(only_large=True)]

    def restart_peak(self) -> None:
        with self._lock:
            for ordinal, _ in self._open_limits():
                self._peaks.restart(ordinal)

    def usage(self) -> Sequence[Usage]:
        with self._lock:
            unread, self._unread = self._unread, {}
            return [*unread.values(), *self._read()]

    def _read(self) -> list[Usage]:
        usages = [self._usage_on(ordinal, limit) for ordinal, limit in self._open_limits()]
        return list(filter(None, usages))

    def _excess_bytes(self, ordinal: int, limit: Limit) -> int:
        counters = self._counters(ordinal)
        most_on_gpu = counters["reserved_bytes"]["all"]["peak"] - limit.host_bytes
        return max(0, int(counters["allocated_bytes"]["all"]["peak"] - most_on_gpu))

    def _usage_on(self, ordinal: int, limit: Limit) -> Usage | None:
        """Reads one device. Python often runs far ahead of the GPU, so a spill may have come and gone unseen."""
        last = self._readings[ordinal]
        counters = self._counters(ordinal)
        allocated = counters["allocated_bytes"]["all"]
        reserved = counters["reserved_bytes"]["all"]
        most_on_gpu = reserved["peak"] - limit.host_bytes
        excess = allocated["peak"] - most_on_gpu
        blocks = self._large_blocks(ordinal)
        new_bytes = max(_newly_used(last.blocks, blocks), excess if excess > last.excess_bytes else 0)
        is_working = allocated["allocated"] != last.allocation_count
        last.blocks = blocks
        last.excess_bytes = max(0, excess)
        last.allocation_count = allocated["allocated"]
        # The small segments are slow to list, but are only used on a GPU so full that the counters show it.
        live_bytes = max(sum(block.size for block in blocks if block.is_live), allocated["current"] - most_on_gpu)
        if not (new_bytes or (live_bytes and is_working)):
            return None
        room = limit.room_bytes(reserved["current"] - limit.host_bytes)
        last.should_have_fitted |= bool(new_bytes) and allocated["peak"] <= room
        return Usage(ordinal, max(new_bytes, live_bytes), allocated["peak"], room, is_new=bool(new_bytes))

    def keep_room(self) -> None:
        with self._lock:
            if self._spilling and not self._plan and has_started(self._torch) and self._spilling.driver.contexts():
                self._start_now()
            now = time.monotonic()
            for ordinal, limit in self._open_limits():
                last = self._readings[ordinal]
                # PyTorch would have done this by itself, had the reserve not come first.
                if last.should_have_fitted and now - last.released_at >= _SECONDS_BETWEEN_RELEASES:
                    last.released_at = now
                    with self._torch.cuda.device(ordinal):
                        self._empty_cache()
                last.should_have_fitted = False
                reserved = self._reserved_bytes(ordinal)
                if reserved != last.reserved_bytes or now - last.checked_at >= _SECONDS_BETWEEN_CHECKS:
                    last.reserved_bytes = reserved
                    last.checked_at = now
                    limit.keep_room(reserved)

    def _note_failure(self, failure: Failure) -> None:
        if self._spilling is None:
            return
        covered = [reserve.streams for reserve in self._on(failure.ordinal) if reserve.is_open]
        place = failure.ordinal, failure.stream
        if failure.is_capturing:
            self._failure = "a CUDA graph was being captured"
        elif any(failure.stream in streams for streams in covered):
            self._failure = ""
        elif place in self._failed_places or (self._plan and place in self._plan):
            self._failure = "no reserve could be made for its stream"
        else:
            self._failed_places.add(place)
            self._failure = "it was on a stream that had no part of the reserve; that stream gets one in the next cell"

    def why_failed(self) -> str:
        return self._failure
