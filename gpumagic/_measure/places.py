"""An allocation is known by its place: its address, in units of CUDA's alignment.

Python's sets and dicts choose a slot by the low bits of a number, and those are zero in every allocation's address.
Tables of addresses collide so often that they are about twice as slow.
"""

from collections.abc import Iterable, Iterator
from itertools import repeat
from operator import lshift, rshift
from typing import NewType

Place = NewType("Place", int)
_ALIGNED_BITS = 8


def place_of(address: int) -> Place:
    return Place(address >> _ALIGNED_BITS)


def places_of(addresses: Iterable[int]) -> Iterator[Place]:
    return map(rshift, addresses, repeat(_ALIGNED_BITS))


def address_of(place: Place) -> int:
    return place << _ALIGNED_BITS


def addresses_of(places: Iterable[Place]) -> Iterator[int]:
    return map(lshift, places, repeat(_ALIGNED_BITS))
