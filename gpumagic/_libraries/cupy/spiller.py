"""Lets CuPy allocate in host RAM when its pool fails, through a wrapper around its allocator."""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from gpumagic._core.interrupts import repeat_dropped_interrupt
from gpumagic._core.patching import around_calls
from gpumagic._libraries.cupy.pools import Pools, innermost_wrapper, is_wrapper, unlink
from gpumagic._libraries.cupy.storage import Home
from gpumagic._libraries.spilling import HEADROOM, PoolSpiller, Spilling

# Asking the driver what is free takes as long as several small operations.
_BYTES_BETWEEN_CHECKS = 16 * 2**20
_PER_THREAD_STREAM = 2


class CupySpiller(PoolSpiller):
    """The `Spiller` for CuPy."""

    def __init__(self, cupy: Any, pools: Pools) -> None:
        super().__init__(pools.host)
        self._cuda = cupy.cuda
        self._pools = pools
        self._spilling: Spilling | None = None
        self._wrapper: Any = None
        self._hooks = ExitStack()
        self._checked_bytes = 0  # the size of the pool when the GPU last had room
        self._is_full = False
        self._failed: tuple[tuple[int, ...], int] | None = None  # the pool's state at a failure, and the request
        self._room_bytes = 0
        self._failure = ""

    def obstacle(self) -> str:
        pool = self._pools.allocator_pool()
        if type(pool) is self._cuda.MemoryAsyncPool or self._pools.base_allocator() is self._cuda.malloc_async:
            return "it uses the async pool"
        if pool is None:
            return "its allocator is none of its own pools, as with RMM"
        return "it uses managed memory" if self._pools.is_managed(pool) else ""

    def start(self, spilling: Spilling) -> None:
        if self._spilling is None:
            self._hooks.enter_context(around_calls(self._cuda, "set_allocator", self._wrapping_again))
            # A spilled array is freed in a destructor, where Python drops every exception.
            self._hooks.enter_context(around_calls(sys, "unraisablehook", repeat_dropped_interrupt))
        self._spilling = spilling
        self._is_full = False
        self._failed = None
        self._wrap()

    @contextmanager
    def _wrapping_again(self, *_: object, **__: object) -> Iterator[None]:
        yield
        self._wrap()

    def _wrap(self) -> None:
        """Puts the wrapper behind any watch's, which then sees a spilled allocation as any other."""
        # Inside `using_allocator` the global allocator is neither used nor allowed to change.
        if self._cuda.memory._get_thread_local_allocator() is not None or self.obstacle():
            return
        outer = innermost_wrapper(self._cuda.get_allocator())
        if outer is not None and outer is self._wrapper:
            return
        if outer is not None and outer.gpumagic_has_stopped:
            unlink(self._cuda, outer)
            outer = innermost_wrapper(self._cuda.get_allocator())
        self._wrapper = self._wrapper_of(self._pools.base_allocator(), self._pools.allocator_pool())
        if outer is None:
            self._cuda.memory.set_allocator(self._wrapper)
        else:
            outer.gpumagic_wraps = self._wrapper

    def stop(self) -> None:
        self._spilling = None
        self._hooks.close()
        if self._wrapper:
            unlink(self._cuda, self._wrapper)
            self._wrapper = None

    def _wrapper_of(self, allocate: Any, pool: Any) -> Any:
        unchecked = 0
        spilled = self.pool.entries

        def malloc(size: int) -> Any:
            nonlocal unchecked
            unchecked += size
            try:
                if unchecked < _BYTES_BETWEEN_CHECKS and not spilled:
                    try:
                        return allocate(size)
                    except MemoryError:
                        self._is_full = True
                unchecked = 0
                return self._allocate(allocate, pool, size) if malloc is self._wrapper else allocate(size)
            except BaseException as error:
                # Leave our frames out of the user's traceback.
                while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
                    error.__traceback__ = error.__traceback__.tb_next
                raise

        # Other libraries find the current pool through `__self__`.
        vars(malloc).update(gpumagic_wraps=allocate, gpumagic_has_stopped=False, __self__=pool)
        return malloc

    def _allocate(self, allocate: Any, pool: Any, size: int) -> Any:
        ordinal = self._cuda.runtime.getDevice()
        pointer = self._on_gpu(allocate, pool, size)
        is_new = pointer is None
        if is_new:
            self._is_full = True
            pointer = self._in_host_ram(ordinal, pool, size)
        if pointer is None:
            # It may take the headroom, and otherwise raises CuPy's own error.
            return allocate(size)
        if self.pool.entries:
            self.note_allocation(ordinal, pool.total_bytes() - pool.free_bytes(), self._room_bytes, is_new=is_new)
        return pointer

    def _on_gpu(self, allocate: Any, pool: Any, size: int) -> Any:
        """Allocates on the GPU, or gives None if that fails or would take the headroom."""
        # CuPy collects garbage before it gives up, which takes up to a fifth of a second.
        state = pool.total_bytes(), pool.free_bytes(), pool.get_limit()
        if self._is_full and size > pool.free_bytes() + self._growth_bytes(pool):
            return None
        if self._failed and self._failed[0] == state and size >= self._failed[1]:
            return None
        try:
            pointer = allocate(size)
        except MemoryError:
            self._failed = (pool.total_bytes(), pool.free_bytes(), pool.get_limit()), size
            return None
        has_grown = pool.total_bytes() > self._checked_bytes
        if has_grown and self._spare_bytes() < 0 and not self._cuda.get_current_stream().is_capturing():
            del pointer
            pool.free_all_blocks()
            if size > self._spare_bytes():
                return None
            pointer = allocate(size)
        self._checked_bytes = pool.total_bytes()
        return pointer

    def _growth_bytes(self, pool: Any) -> int:
        """Says by how much the pool can grow."""
        spare = max(0, self._spare_bytes())
        return min(spare, max(0, pool.get_limit() - pool.total_bytes())) if pool.get_limit() else spare

    def _spare_bytes(self) -> int:
        """Says how much of the GPU is free beyond the headroom. It makes the context, if there is none yet."""
        with self._spilling.driver.sparing_captures() if self._spilling else nullcontext():
            free_bytes, _ = self._cuda.runtime.memGetInfo()
        return int(free_bytes) - HEADROOM

    def _in_host_ram(self, ordinal: int, pool: Any, size: int) -> Any:
        stream = self._cuda.get_current_stream()
        # A graph would go on using the pages after they had been returned.
        self._failure = "a CUDA graph was being captured" if stream.is_capturing() else ""
        if self._failure or self._spilling is None:
            return None
        is_per_thread = stream.ptr == _PER_THREAD_STREAM
        key = (stream.ptr, threading.get_ident()) if is_per_thread else stream.ptr
        room = pool.total_bytes() + self._growth_bytes(pool)
        host = self.pool.allocate(self._spilling, ordinal, key, size)
        if host is None:
            return None
        self._room_bytes = room
        memory = self._cuda.UnownedMemory(host.address, host.size, host, ordinal)
        part = self._pools.parts_of(pool)[ordinal]
        host.home = Home(weakref.ref(part), is_async=False, stream_id=None if is_per_thread else stream.ptr)
        host.owner_id = id(memory)
        return self._cuda.MemoryPointer(memory, 0)

    def why_failed(self) -> str:
        failure, self._failure = self._failure, ""
        if not is_wrapper(self._cuda.get_allocator()):
            return "it did not go through CuPy's global allocator"
        return failure
