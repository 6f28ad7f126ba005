"""The simulated GPU as this process sees it: one context, and allocations that are only addresses."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from threading import Event

from gpumagic._core.errors import GpuMagicError
from gpumagic._device.protocols import DEFAULT_STACK_LIMIT, Checkpoint, Extent, HostPages, Stack, Unavailable
from gpumagic._records.devices import Gpu
from gpumagic._simulator import folder
from gpumagic._simulator.gpu_monitor import GPU, SimulatedMonitor

_CONTEXT_BYTES = 200 * 2**20
_THREADS = 2**15


class _Pages(HostPages):
    def __init__(self, address: int) -> None:
        self.address = self.host_address = address

    def contents(self) -> memoryview:
        return memoryview(b"")


class SimulatedDriver:
    def __init__(self, shared: Path) -> None:
        self._shared = shared
        self._gpu_monitor = SimulatedMonitor(shared)
        self._sizes: dict[int, int] = {}
        self._next_address = 2**40
        self._stack: Stack | None = None  # None until there is a context
        self._is_parked = False

    def malloc(self, size: int) -> int | None:
        if self._stack is None:
            self._stack = Stack(DEFAULT_STACK_LIMIT, _THREADS)
            self._publish()
        if size > self.free_bytes(0):
            return None
        address, self._next_address = self._next_address, self._next_address + size
        self._sizes[address] = size
        self._publish()
        return address

    def free(self, address: int) -> None:
        del self._sizes[address]
        self._publish()

    def _publish(self) -> None:
        stack = self._stack.reserved_above() if self._stack else 0
        self._shared.mkdir(parents=True, exist_ok=True)
        draft = self._shared / f"{threading.get_native_id()}.draft"
        used_bytes = 0 if self._is_parked else _CONTEXT_BYTES + stack + sum(self._sizes.values())
        draft.write_text(str(used_bytes))
        draft.replace(self._shared / f"{os.getpid()}.bytes")

    def contexts(self) -> Mapping[int, Gpu]:
        return {0: replace(GPU, index=None, cuda_index=0)} if self._stack else {}

    def use_device(self, ordinal: int) -> AbstractContextManager[None]:
        return nullcontext()

    def sparing_captures(self) -> AbstractContextManager[None]:
        return nullcontext()

    def free_bytes(self, ordinal: int) -> int:
        return self._gpu_monitor.memory(GPU).free_bytes

    def stack(self, ordinal: int) -> Stack:
        assert self._stack is not None
        return self._stack

    def set_stack_limit(self, ordinal: int, limit: int) -> None:
        self._stack = Stack(limit, _THREADS)
        self._publish()

    def stack_needs(self, ordinal: int, modules: Iterable[int]) -> set[int]:
        return set()

    def synchronize(self, ordinal: int) -> None:
        """Does nothing, since simulated work is done by the time that its call returns."""

    def is_capturing(self, ordinal: int, streams: Iterable[int]) -> bool:
        return False

    def extents(self, ordinal: int, addresses: Iterable[int]) -> list[Extent]:
        wanted = list(addresses)
        extents = []
        for start, size in self._sizes.items():
            if any(start <= address < start + size for address in wanted):
                extents.append(Extent(start, size))
        return extents

    def map_host(self, ordinal: int, sizes: Sequence[int], meanwhile: Callable[[], None]) -> list[HostPages]:
        *starts, self._next_address = accumulate(sizes, initial=self._next_address)
        return list(map(_Pages, starts))

    def copy(self, target: int, source: int, size: int) -> None:
        """Does nothing, since the values are NumPy's, wherever they are counted."""

    def tracing(
        self, allocated: Callable[[int, int], None], freed: Callable[[int], None]
    ) -> AbstractContextManager[None]:
        raise Unavailable("the simulated GPU runs no native code")

    def checkpoint(self) -> Checkpoint:
        return self

    def sync_calls_blocked(self, may_end: Event) -> AbstractContextManager[None]:
        return nullcontext()

    def obstacle(self) -> str:
        return "" if os.name == "posix" else "the driver can only do this on Linux"

    def take(self) -> None:
        self._is_parked = True
        self._publish()

    def is_taken(self) -> bool:
        return self._is_parked

    def is_only_locked(self) -> bool:
        return False

    def restore(self) -> None:
        self._is_parked = False
        self._publish()


@cache
def this_driver() -> SimulatedDriver:
    shared = folder()
    if shared is None:
        raise GpuMagicError("The simulated GPU is off. Start it with `gpumagic demo --simulate`.")
    return SimulatedDriver(shared)
