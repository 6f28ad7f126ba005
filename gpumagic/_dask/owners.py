"""Which of the notebook's names keep which task results alive."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from distributed import Client, Future
from distributed.core import Server
from distributed.deploy.cluster import Cluster

from gpumagic._dask.messages import Owner
from gpumagic._heap.objects import collector_paused
from gpumagic._heap.roots import Roots
from gpumagic._records.kinds import Kind
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker


@dataclass(frozen=True)
class ResultOwners:
    """Which of the user's names own which task results. It holds keys and names, and no future."""

    owners: Mapping[Hashable, Owner]
    sharers: Mapping[Owner, tuple[str, ...]]  # the other names that hold some of an owner's results
    pending: tuple[Owner, ...]  # those whose results are not all computed yet


def _is_on_cluster(future: "Future[object]", client: Client) -> bool:
    # Equal computations have equal keys, on any cluster.
    scheduler = future.client.scheduler if future.client else None
    return bool(scheduler and client.scheduler and scheduler.address == client.scheduler.address)


def find_owners(client: Client, roots: Roots, limit: int) -> ResultOwners:
    finder = TypeMatcher((Future,), walls=(Client, Cluster, Server))
    walker = Walker([finder], Reach.DATA, limit, [*roots.bookkeeping, *roots.hosts])
    claims = []
    with collector_paused():
        for root in roots.entries:
            walked = walker.walk(root.values)
            futures = [span.array for span in walked.spans if _is_on_cluster(span.array, client)]
            if futures:
                # A lazy collection holds the futures of the persisted one that it is built on, and more besides.
                rank = (root.kind != Kind.VARIABLE, len(walked.seen))
                claims.append((rank, Owner(root.kind, root.name), futures))
    owners: dict[Hashable, Owner] = {}
    holders: dict[Owner, dict[str, None]] = defaultdict(dict)
    pending: dict[Owner, None] = {}
    for _, claimant, futures in sorted(claims, key=lambda claim: claim[0]):
        for future in futures:
            owner = owners.setdefault(future.key, claimant)
            holders[owner][claimant.name] = None
            if future.status in ("pending", "lost"):
                pending[owner] = None
    sharers = {owner: tuple(names)[1:] for owner, names in holders.items()}
    return ResultOwners(owners, sharers, tuple(pending))
