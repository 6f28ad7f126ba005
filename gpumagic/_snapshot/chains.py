"""Recovers the references by which a walk reached an object. The walk itself records none, for speed."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

from gpumagic._snapshot.walk import WalkResult

_CHUNK = 64


def _through_dicts(*objects: object) -> list[Any]:
    """Lists what the objects' dicts refer to. Python moves attributes into a dict when they are first read by name."""
    return gc.get_referents(*(child for child in gc.get_referents(*objects) if type(child) is dict))


def _parents_in(level: list[Any], orphans: set[int]) -> Iterator[tuple[int, Any]]:
    for children_of in (gc.get_referents, _through_dicts):
        for start in range(0, len(level), _CHUNK):
            if not orphans:
                return
            chunk = level[start : start + _CHUNK]
            if len(chunk) > 1 and orphans.isdisjoint(map(id, children_of(*chunk))):
                continue
            for parent in chunk:
                children = reversed(children_of(parent))
                adopted = filter(orphans.__contains__, map(id, children))
                for key in islice(adopted, len(orphans)):
                    orphans.remove(key)
                    yield key, parent


class Ancestry:
    """The shortest chains from a walk's start to some objects in it."""

    def __init__(self, walked: WalkResult, targets: Iterable[object]) -> None:
        self.links = walked.links
        self._parents: dict[int, Any] = {}
        wanted = set(map(id, targets))
        for depth in range(len(walked.levels) - 1, 0, -1):
            wanted_in_level = filter(wanted.__contains__, map(id, walked.levels[depth]))
            # This stops at the last of them, which for a list of equal arrays is near the start.
            here = set(islice(wanted_in_level, len(wanted)))
            found = {key: self.links[key].parent for key in here & self.links.keys()}
            found.update(_parents_in(walked.levels[depth - 1], here - found.keys()))
            self._parents.update(found)
            wanted -= here
            wanted.update(map(id, found.values()))

    def chain(self, target: object) -> list[Any]:
        """Lists the objects from the start to the target. It begins later if another thread has since cut it."""
        chain = [target]
        while id(chain[-1]) in self._parents:
            chain.append(self._parents[id(chain[-1])])
        return chain[::-1]


def _edges_into(walked: WalkResult, targets: set[int]) -> Iterator[tuple[Any, int]]:
    for level in walked.levels:
        for start in range(0, len(level), _CHUNK):
            chunk = level[start : start + _CHUNK]
            if targets.isdisjoint(map(id, gc.get_referents(*chunk))):
                continue
            for parent in chunk:
                for key in targets.intersection(map(id, gc.get_referents(parent))):
                    yield parent, key


def _new_tails(chains: list[list[Any]], known: dict[int, list[Any]]) -> dict[int, list[Any]]:
    """Gives the rest of the chain from each object after its start, by that object's id, unless that is known."""
    tails = {}
    for chain in chains:
        for index in range(1, len(chain)):
            if id(chain[index]) not in known:
                tails[id(chain[index])] = chain[index:]
    return tails


def all_chains(walked: WalkResult, targets: Sequence[object], most: int) -> list[list[Any]]:
    """Lists the shortest chain to each target, then the other ways into those chains, up to a number."""
    ancestry = Ancestry(walked, targets[:most])
    chains = fresh = [ancestry.chain(target) for target in targets[:most]]
    tails: dict[int, list[Any]] = {}
    while fresh and len(chains) < most:
        new = _new_tails(fresh, tails)
        tails |= new
        known = {(id(parent), id(child)) for chain in chains for parent, child in pairwise(chain)}
        found = ((parent, key) for parent, key in _edges_into(walked, set(new)) if (id(parent), key) not in known)
        edges = list(islice(found, most * 4))
        ancestry = Ancestry(walked, (parent for parent, _ in edges))
        ways = (ancestry.chain(parent) + tails[key] for parent, key in edges)
        # A way that passes an object twice is only a cycle on a chain that is known.
        fresh = [way for way in ways if len(set(map(id, way))) == len(way)]
        chains = chains + fresh
    return chains[:most]
