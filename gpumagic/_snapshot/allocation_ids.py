"""An allocation is known by its id: its address, in units of CUDA's alignment.

Python's sets and dicts choose a slot by the low bits of a number, and those are zero in every allocation's address.
Tables of addresses collide so often that they are about twice as slow.
"""

from collections.abc import Iterable, Iterator
from itertools import repeat
from operator import lshift, rshift
from typing import NewType

AllocationId = NewType("AllocationId", int)
_ALIGNED_BITS = 8


def place_of(address: int) -> AllocationId:
    return AllocationId(address >> _ALIGNED_BITS)


def places_of(addresses: Iterable[int]) -> Iterator[AllocationId]:
    return map(rshift, addresses, repeat(_ALIGNED_BITS))


def address_of(place: AllocationId) -> int:
    return place << _ALIGNED_BITS


def addresses_of(places: Iterable[AllocationId]) -> Iterator[int]:
    return map(lshift, places, repeat(_ALIGNED_BITS))
