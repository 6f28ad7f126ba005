"""Finds the stream that a block of a CuPy pool was allocated on.

A pool has an arena for each stream, and reuses freed memory at once within it. That is safe only on that stream, so a
block has to come back to the same arena. CuPy does not show the arena of a live block, but does that of a free one.
"""

import gc
import math
from bisect import bisect_right
from typing import Any


def _arenas_of(pool: Any) -> dict[int, Any]:
    """Gives a pool's arenas, by the number that CuPy knows their streams by."""
    arenas = {}
    for table in gc.get_referents(pool):
        if type(table) is dict:
            # CuPy 13 has a second dict, of the chunks that are in use.
            arenas.update({key: value for key, value in table.items() if type(value).__name__ != "_Chunk"})
    return arenas


def _free_chunks(pool: Any, stream_id: int, arena: Any, chunk_type: type) -> list[Any]:
    if hasattr(pool, "_debug_arena_get_index"):
        return [chunk for _, chunk in pool._debug_arena_get_index(stream_id)]
    if not hasattr(chunk_type, "stream_ident"):
        raise LookupError("its pools do not show which stream a block belongs to")
    # In CuPy 13, an arena has a list of sets of chunks.
    sets = gc.get_referents(*gc.get_referents(arena))
    return [chunk for chunk in gc.get_referents(*sets) if type(chunk) is chunk_type]


class FreeChunks:
    """The free memory of one device's pool at one moment. Making it raises `LookupError` where that is hidden."""

    def __init__(self, pool: Any, chunk_type: type) -> None:
        arenas = _arenas_of(pool)
        self._only_stream_id: int | None = next(iter(arenas)) if len(arenas) == 1 else None
        self._starts: list[tuple[int, int]] = []  # each with its stream
        if self._only_stream_id is None:
            for stream_id, arena in arenas.items():
                chunks = _free_chunks(pool, stream_id, arena, chunk_type)
                self._starts += [(chunk.mem.ptr, stream_id) for chunk in chunks]
        self._starts.sort()

    def stream_id_at(self, address: int) -> int:
        """Gives the stream of the segment in which this address has just been freed."""
        if self._only_stream_id is not None:
            return self._only_stream_id
        index = bisect_right(self._starts, (address, math.inf)) - 1
        _, stream_id = self._starts[index]
        return stream_id
