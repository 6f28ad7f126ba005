"""A copy of the arrays' values, for the case that the driver cannot restore a parked process."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from gpumagic._device.protocols import CudaError, Extent
from gpumagic._heap.objects import all_instances, keep_for_good
from gpumagic._libraries.moving import HostBlock, Mover
from gpumagic._libraries.protocol import Span
from gpumagic._reset.checks import lack_of_host_ram
from gpumagic._reset.moving.transfer import copies_in_host_ram, counting
from gpumagic._snapshot.runtime import Progress, Runtime
from gpumagic._snapshot.walk import inspect


def _merged(spans: Iterable[Span]) -> Iterator[Extent]:
    start = end = 0
    for address, size in sorted({(span.address, span.size) for span in spans if span.size}):
        if address >= end:
            yield from [Extent(start, end - start)] if end else ()
            start = address
        end = max(end, address + size)
    yield from [Extent(start, end - start)] if end else ()


class SafetyCopy:
    """Each array that is not offloaded, copied if host RAM allows. Making it copies nothing yet."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._movers: list[Mover] = []
        self._hosts = dict(runtime.offloaded)  # by the address that the arrays have
        self._starts = sorted(self._hosts)
        self.is_whole = True  # whether every array's values would survive
        spans: list[Span] = []
        for library in runtime.libraries():
            if mover := library.mover(runtime.offloaded):
                self._movers.append(mover)
                found = inspect(library, arrays := mover.arrays(), thorough=False).spans
                spans += (span for span in found if self._read(span.address, span.size) is None)
                self.is_whole &= mover.can_rescue(arrays)
            elif library.has_used_gpu() is not False:
                self.is_whole &= not inspect(library, all_instances(library.array_types), thorough=False).spans
        ordinals = runtime.driver.contexts()
        self._extents = {one: list(_merged(span for span in spans if span.ordinal == one)) for one in ordinals}
        self.size = 0

    def take(self, other_bytes: int, progress: Progress) -> None:
        """`other_bytes` is what the checkpoint itself needs of host RAM."""
        size = sum(extent.size for extents in self._extents.values() for extent in extents)
        if size and lack_of_host_ram(other_bytes + size):
            self.is_whole = False
            return
        count = counting(progress, "Making a safety copy", size)
        try:
            for ordinal, extents in self._extents.items():
                hosts = copies_in_host_ram(self._runtime.driver, ordinal, extents, count)
                self._hosts.update(zip((extent.address for extent in extents), hosts, strict=True))
                self.size += sum(host.size for host in hosts)
        except (CudaError, OSError):
            self.is_whole = False
        self._starts = sorted(self._hosts)

    def _read(self, address: int, size: int) -> memoryview | None:
        if (index := bisect_right(self._starts, address) - 1) < 0:
            return None
        host: HostBlock = self._hosts[self._starts[index]]
        if (offset := address - self._starts[index]) + size > host.size:
            return None
        return host.pages.contents()[host.offset + offset : host.offset + offset + size]

    def rescue(self) -> bool:
        """Says whether there were any values to rescue."""
        keep_for_good(self)
        for mover in self._movers if self._hosts else ():
            mover.rescue(self._read)
        return bool(self._hosts)

    def drop(self) -> None:
        self._hosts, self._starts = {}, []
