"""Reaches the caches that a library keeps for each thread, such as CuPy's FFT plans, on a worker's task threads."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from distributed import Worker

from gpumagic._libraries.protocol import Cache, Libraries, Library
from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind
from gpumagic._snapshot.walk import TypeMatcher

_SECONDS_TO_GATHER = 2

Value = TypeVar("Value")


def count_running_tasks(workers: Iterable[Worker]) -> int:
    # A task is active from just before its thread has it. An actor's method has only a thread.
    return sum(len({*worker.active_keys, *worker.active_threads.copy().values()}) for worker in workers)


def _thread_pools(workers: Iterable[Worker]) -> Iterable[Any]:
    pools = (pool for worker in workers for name, pool in worker.executors.items() if name != "offload")
    return {id(pool): pool for pool in pools if getattr(pool, "_threads", None)}.values()


def _on_each_thread(pool: Any, function: Callable[[], Value]) -> list[Value]:
    """Each call waits for the others, so no thread can take two. Raises `TimeoutError` if a thread is taken."""
    barrier = threading.Barrier(pool._max_workers)

    def visit() -> Value:
        barrier.wait()
        return function()

    visits = [pool.submit(visit) for _ in range(barrier.parties)]
    try:
        return [one.result(_SECONDS_TO_GATHER) for one in visits]
    finally:
        barrier.abort()


class ThreadCaches(TypeMatcher):
    """Offers the task threads' caches as those of one more library. Make it only while no task runs."""

    def __init__(self, runtime: Runtime, workers: Sequence[Worker]) -> None:
        super().__init__()
        self._runtime, self._pools = runtime, _thread_pools(workers)
        self._caches = {ordinal: self._gather(ordinal) for ordinal in runtime.driver.contexts()}

    def caches(self, ordinal: int) -> Sequence[Cache]:
        return self._caches.get(ordinal, ())

    def all(self) -> list[Cache]:
        return [cache for caches in self._caches.values() for cache in caches]

    def _gather(self, ordinal: int) -> list[Cache]:
        contents: dict[tuple[Kind, str], tuple[object, ...]] = {}
        for pool in self._pools:
            for caches in _on_each_thread(pool, partial(self._of_this_thread, ordinal)):
                for cache in caches:
                    contents[cache.kind, cache.name] = (*contents.get((cache.kind, cache.name), ()), *cache.contents)
        return [Cache(kind, name, partial(self._clear, ordinal, name), held) for (kind, name), held in contents.items()]

    def _of_this_thread(self, ordinal: int) -> list[Cache]:
        # A cache with no contents is the whole process's, and the library itself offers it.
        with self._runtime.driver.use_device(ordinal):
            return [one for library in self._runtime.libraries() for one in library.caches(ordinal) if one.contents]

    def _clear(self, ordinal: int, name: str) -> None:
        def clear() -> None:
            with self._runtime.driver.use_device(ordinal):
                for cache in self._of_this_thread(ordinal):
                    if cache.name == name:
                        cache.clear()

        for pool in self._pools:
            _on_each_thread(pool, clear)


class WithThreadCaches(Libraries):
    """The imported libraries, and `ThreadCaches` as one more."""

    def __init__(self, libraries: Libraries, caches: ThreadCaches) -> None:
        self._libraries, self._caches = libraries, caches

    def __call__(self) -> Sequence[Library]:
        return [*self._libraries(), self._caches]
