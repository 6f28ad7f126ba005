"""A copy of the arrays' values, for a parked process that cannot come back to the GPU."""

import ctypes
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from gpumagic._core.errors import UnknownVersion, warn_on_fault
from gpumagic._core.units import format_count, format_size
from gpumagic._device.protocols import CudaError, Extent
from gpumagic._freeing.checks import lack_of_host_ram
from gpumagic._heap.objects import all_instances, keep_for_good, tracked_instances
from gpumagic._libraries.moving import Rescuer
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import Pool, Span
from gpumagic._moving.ranges import Ranges, merged
from gpumagic._moving.transfer import copies_in_host_ram, counting
from gpumagic._process.runtime import Progress, Runtime
from gpumagic._snapshot.counters import read_pools
from gpumagic._snapshot.walk import inspect

# A library keeps a little for itself that no array shows, such as cuDNN's state for dropout.
_MOST_UNEXPLAINED = 16 * 2**20
_COMPARED_AT_ONCE = 2**26


def _spans_behind(library: Library, arrays: Sequence[Any]) -> list[Span]:
    """Lists the memory of arrays and of all that they lead to, such as an autograd graph's tensors."""
    spans: list[Span] = []
    seen: dict[int, Any] = {}
    fresh = {id(array): array for array in arrays}
    while True:
        seen |= fresh
        findings = inspect(library, list(fresh.values()), thorough=True, strict=True)
        spans += findings.spans
        children = tracked_instances(library.array_types, [link.child for link in findings.links])
        fresh = {id(child): child for child in children if id(child) not in seen}
        if not fresh:
            return spans


def _unexplained_bytes(pool: Pool, spans: Iterable[Span]) -> int:
    """Gives how much of a pool is in use by none of these spans."""
    sizes = {
        span.address: span.size for span in spans if span.ordinal == pool.ordinal and span.pool in (None, pool.name)
    }
    layout = pool.layout() if pool.layout else None
    if layout is None:
        return pool.live_bytes - sum(sizes.values())
    explained = {*sizes, *chain.from_iterable(layout.workspaces)}
    return sum(size for address, size in zip(layout.addresses, layout.sizes, strict=True) if address not in explained)


class SafetyCopy:
    """The values of each array that is not offloaded. Making it copies nothing yet."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._driver = runtime.driver
        self.rescuers: list[Rescuer] = []
        self.gaps: list[str] = []  # each says why some values would not survive
        self.size = 0
        self._hosts = runtime.hosts()  # by the address that the arrays have
        self._starts = sorted(self._hosts)
        self._pools = [pool for ordinal in runtime.driver.contexts() for pool in read_pools(runtime, ordinal)]
        self._extents: dict[int, list[Extent]] = {ordinal: [] for ordinal in runtime.driver.contexts()}
        rescuers = {
            library: library.rescuer() for library in runtime.libraries() if library.has_used_gpu() is not False
        }
        # First those with a rescuer, since the arrays of the others may only lend their memory to these.
        for library in sorted(rescuers, key=lambda library: rescuers[library] is None):
            try:
                self._add(library, rescuers[library])
            except UnknownVersion as error:
                self.gaps.append(str(error)[0].lower() + str(error)[1:])
            except Exception as error:
                self.gaps.append(f"{library.name}'s arrays cannot be listed ({type(error).__name__}: {error})")

    def _add(self, library: Library, rescuer: Rescuer | None) -> None:
        arrays = rescuer.arrays() if rescuer else []
        spans = _spans_behind(library, [*arrays, *all_instances(library.array_types)])
        if rescuer:
            self.rescuers.append(rescuer)
            lacking = self._add_values(rescuer, library, arrays)
        else:
            copied = Ranges(chain.from_iterable(self._extents.values()))
            lacking = sum(not copied.around(span.address) for span in spans)
        if lacking:
            counted = format_count(lacking, f"{library.name} array")
            self.gaps.append(f"{counted} could not be read from a copy")
        # An adapter that misses arrays without an error shows only here.
        pools = [pool for pool in self._pools if pool.library == library.name and not pool.remainder]
        unexplained = sum(_unexplained_bytes(pool, spans) for pool in pools)
        if unexplained > _MOST_UNEXPLAINED and not library.naming.why_unnamed():
            self.gaps.append(f"{format_size(unexplained)} of {library.name}'s memory is in no array that can be found")

    def _add_values(self, rescuer: Rescuer, library: Library, arrays: list[Any]) -> int:
        """Notes what to copy for these arrays, and gives the number of those that no copy would save."""
        spans, links = inspect(library, arrays, thorough=False, strict=True)
        # A sparse array has its values in its components.
        parts = tracked_instances(library.array_types, [link.child for link in links])
        spans += inspect(library, parts, thorough=False, strict=True).spans
        lacking = sum(not rescuer.can_rescue(array) for array in arrays)
        for ordinal, extents in self._extents.items():
            wanted = [(rescuer.extent_of(span), span.pool) for span in spans if span.ordinal == ordinal]
            extents += (extent for extent, pool in wanted if pool and extent.size)
            unpooled = {extent for extent, pool in wanted if not pool and extent.size and self._read(extent) is None}
            allocated = self._allocated_around(ordinal, unpooled)
            extents += filter(allocated.contain, unpooled)
            # A view of memory that has been freed has no values to lose.
            lacking += sum(
                bool(allocated.around(extent.address)) and not allocated.contain(extent) for extent in unpooled
            )
        return lacking

    def _allocated_around(self, ordinal: int, extents: Iterable[Extent]) -> Ranges:
        """Gives the memory that a pool or the driver vouches for. Reading any other would crash the process."""
        layouts = filter(None, (pool.layout() for pool in self._pools if pool.layout and pool.ordinal == ordinal))
        blocks = [Extent(*block) for layout in layouts for block in zip(layout.addresses, layout.sizes, strict=True)]
        in_pools = Ranges(blocks)
        outside_pools = (extent.address for extent in extents if not in_pools.contain(extent))
        return Ranges([*blocks, *self._driver.extents(ordinal, outside_pools)])

    def take(self, other_bytes: int, progress: Progress) -> None:
        """Makes the copy, or adds a gap. `other_bytes` is what the checkpoint itself needs of host RAM."""
        self._extents = {ordinal: merged(extents) for ordinal, extents in self._extents.items()}
        size = sum(extent.size for extents in self._extents.values() for extent in extents)
        lack = lack_of_host_ram(other_bytes + size) if size else ""
        if lack:
            self.gaps.append(f"there is no room for one: {lack}")
            return
        count = counting(progress, "Making a safety copy", size)
        try:
            for ordinal, extents in self._extents.items():
                hosts = copies_in_host_ram(self._driver, ordinal, extents, count)
                self._hosts.update(zip((extent.address for extent in extents), hosts, strict=True))
                self.size += sum(host.size for host in hosts)
        except (CudaError, OSError) as error:
            self.gaps.append(f"copying them failed ({error})")
        self._starts = sorted(self._hosts)

    def _read(self, extent: Extent) -> memoryview | None:
        index = bisect_right(self._starts, extent.address) - 1
        if index < 0:
            return None
        host = self._hosts[self._starts[index]]
        offset = extent.address - self._starts[index]
        if offset + extent.size > host.size:
            return None
        start = host.offset + offset
        return host.pages.contents()[start : start + extent.size]

    def matches_gpu(self) -> bool:
        """Says whether the GPU works, and still has all that was copied."""
        try:
            for ordinal, extents in self._extents.items():
                self._driver.synchronize(ordinal)
                with self._driver.use_device(ordinal):
                    if not all(map(self._matches, _in_pieces(extents))):
                        return False
        except CudaError:
            return False
        return True

    def _matches(self, extent: Extent) -> bool:
        copied = self._read(extent)
        if not copied:
            return True
        on_gpu = bytearray(extent.size)
        target = ctypes.addressof(ctypes.c_char.from_buffer(on_gpu))
        self._driver.copy(target, extent.address, extent.size)
        return on_gpu == copied

    def rescue(self) -> bool:
        """Makes the arrays readable from the copy, for good. Says whether it has any values, and all went well."""
        keep_for_good(self)
        rescued = 0
        for rescuer in self.rescuers:
            with warn_on_fault("bring the values back from the safety copy"):
                rescuer.rescue(self._read)
                rescued += 1
        return bool(self._hosts) and rescued == len(self.rescuers)

    def drop(self) -> None:
        self._hosts, self._starts = {}, []


def _in_pieces(extents: Iterable[Extent]) -> Iterator[Extent]:
    for address, size in extents:
        for offset in range(0, size, _COMPARED_AT_ONCE):
            yield Extent(address + offset, min(_COMPARED_AT_ONCE, size - offset))
