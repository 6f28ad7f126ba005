"""A worker's task results, as the roots of its ledger."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dask.utils import key_split
from distributed import Worker

from gpumagic._core.errors import Refused
from gpumagic._dask.messages import Owner, WorkerRequest
from gpumagic._heap.roots import Root, Roots
from gpumagic._libraries.readings import Cache
from gpumagic._records.kinds import Kind
from gpumagic._records.messages import Message
from gpumagic._snapshot.holder_rows import RowKey
from gpumagic._wording import row_advice


def _dicts_within(stores: Iterable[object]) -> Iterator[dict[Any, Any]]:
    """Lists the plain dicts that the stores are built on.

    Asking a store for a result would unspill it, or mark it as just used. Dask's SpillBuffer and dask-cuda's
    DeviceHostFile and ProxifyHostFile all are mappings made of mappings, with what is in memory in a plain dict.
    """
    pending = list(stores)
    seen = set()
    while pending:
        store = pending.pop()
        if id(store) in seen or not issubclass(type(store), Mapping):
            continue
        seen.add(id(store))
        if isinstance(store, dict):
            yield store
        else:
            pending += getattr(store, "__dict__", {}).values()


def held_results(worker: Worker) -> Iterator[dict[Hashable, object]]:
    """Gives a copy of each dict in which the worker keeps results, less the store's own sizes and file names."""
    tasks = worker.state.tasks
    for store in _dicts_within([worker.data, worker.state.actors]):
        entries = list(dict.items(store))
        yield {key: value for key, value in entries if key in tasks and type(value) not in (int, float, bool, str)}


class WorkerNamespace:
    """The task results of all the workers in this process, as roots. None can be deleted."""

    def __init__(self, workers: Sequence[Worker], question: WorkerRequest) -> None:
        self.workers = workers
        self.question = question
        self.is_busy = True  # until its task threads have been seen idle
        self.caches: Sequence[Cache] = ()  # those threads'
        self.prefixes: dict[RowKey, frozenset[str]] = {}

    def roots(self) -> Roots:
        entries: list[Root] = []
        for worker in self.workers:
            for store in held_results(worker):
                entries += self._group(store)
        self.prefixes = {}
        for root in entries:
            key = (root.kind, root.name)
            self.prefixes[key] = self.prefixes.get(key, frozenset()) | {str(root.detail)}
        for cache in self.caches:
            entries.append(Root(cache.name, cache.contents, cache.kind, advice=row_advice.RESET_FREES))
        return Roots(entries, hosts=self.workers, code=self.question.code)

    def _group(self, store: Mapping[Hashable, object]) -> list[Root]:
        groups: dict[tuple[Owner, str], dict[Hashable, object]] = defaultdict(dict)
        for key, value in store.items():
            prefix = key_split(key)
            owner = self.question.owners.get(key) or Owner(Kind.TASK, prefix)
            groups[owner, prefix][key] = value
        return [
            Root(owner.name, (results,), owner.kind, Message(prefix)) for (owner, prefix), results in groups.items()
        ]

    def can_delete(self, name: str) -> bool:
        return False

    def drop(self, kind: Kind, names: Collection[str]) -> None:
        raise Refused("task results are never dropped")
