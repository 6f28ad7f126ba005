"""Reaches the caches that a library keeps for each thread, such as CuPy's FFT plans, on a worker's task threads."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from distributed import Worker

from gpumagic._libraries.protocol import Caches, Libraries, Library
from gpumagic._libraries.readings import Cache
from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind
from gpumagic._snapshot.walk import TypeMatcher

_SECONDS_TO_GATHER = 2

Value = TypeVar("Value")


def count_running_tasks(workers: Iterable[Worker]) -> int:
    # A task is active from just before its thread has it. An actor's method has only a thread.
    return sum(len({*worker.active_keys, *worker.active_threads.copy().values()}) for worker in workers)


def _thread_pools(workers: Iterable[Worker]) -> Iterable[Any]:
    pools = {}
    for worker in workers:
        for name, pool in worker.executors.items():
            if name != "offload" and getattr(pool, "_threads", None):
                pools[id(pool)] = pool
    return pools.values()


def _on_each_thread(pool: Any, function: Callable[[], Value]) -> list[Value]:
    """Calls the function once on each of the pool's threads, and raises `TimeoutError` if a thread is taken.

    Each call waits for the others, so no thread can take two.
    """
    barrier = threading.Barrier(pool._max_workers)

    def visit() -> Value:
        barrier.wait()
        return function()

    futures = [pool.submit(visit) for _ in range(barrier.parties)]
    try:
        return [future.result(_SECONDS_TO_GATHER) for future in futures]
    finally:
        barrier.abort()


class ThreadCaches(Caches):
    """The caches of the task threads. Make it only while no task runs."""

    def __init__(self, runtime: Runtime, workers: Sequence[Worker]) -> None:
        self._runtime = runtime
        self._pools = _thread_pools(workers)
        self._caches = {ordinal: self._gather(ordinal) for ordinal in runtime.driver.contexts()}

    def on_device(self, ordinal: int) -> Sequence[Cache]:
        return self._caches.get(ordinal, ())

    def all(self) -> list[Cache]:
        return [cache for caches in self._caches.values() for cache in caches]

    def _gather(self, ordinal: int) -> list[Cache]:
        contents: dict[tuple[Kind, str], tuple[object, ...]] = {}
        for pool in self._pools:
            for caches in _on_each_thread(pool, partial(self._of_this_thread, ordinal)):
                for cache in caches:
                    key = (cache.kind, cache.name)
                    contents[key] = (*contents.get(key, ()), *cache.contents)
        return [Cache(kind, name, partial(self._clear, ordinal, name), held) for (kind, name), held in contents.items()]

    def _of_this_thread(self, ordinal: int) -> list[Cache]:
        # A cache with no contents is the whole process's, and the library itself offers it.
        caches: list[Cache] = []
        with self._runtime.driver.use_device(ordinal):
            for library in self._runtime.libraries():
                caches += [cache for cache in library.caches.on_device(ordinal) if cache.contents]
        return caches

    def _clear(self, ordinal: int, name: str) -> None:
        def clear() -> None:
            with self._runtime.driver.use_device(ordinal):
                for cache in self._of_this_thread(ordinal):
                    if cache.name == name:
                        cache.clear()

        for pool in self._pools:
            _on_each_thread(pool, clear)


class WithThreadCaches(Libraries):
    """The imported libraries, and one more that has only the `ThreadCaches`."""

    def __init__(self, libraries: Libraries, caches: ThreadCaches) -> None:
        self._libraries = libraries
        self._holder = TypeMatcher()
        self._holder.caches = caches

    def __call__(self) -> Sequence[Library]:
        return [*self._libraries(), self._holder]
