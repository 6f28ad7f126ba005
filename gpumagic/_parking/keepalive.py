"""Keeps every existing object alive, since a finaliser that frees GPU memory would block a parked process."""

import gc
import io
import sys
from contextlib import suppress
from itertools import filterfalse

from gpumagic._heap.objects import all_objects, keep_for_good, tracked_instances

# These are whole only once they are closed.
_ARCHIVES = (
    ("shelve", "Shelf"),
    ("zipfile", "ZipFile"),
    ("gzip", "GzipFile"),
    ("bz2", "BZ2File"),
    ("lzma", "LZMAFile"),
    ("compression.zstd", "ZstdFile"),
)
_BUFFERS = ((io.BufferedWriter, "flush"), (io.BufferedRandom, "flush"))


class KeepAlive:
    """A reference to every object. Turning the collector off would stop neither `gc.collect()` nor a `del`."""

    def __init__(self) -> None:
        self._objects = all_objects()
        self._objects += filterfalse(gc.is_tracked, gc.get_referents(*self._objects))

    def end(self) -> None:
        self._objects = []

    def leak_at_exit(self) -> None:
        """At exit, those finalisers crash the process. A file's would have completed it, so that is done here."""
        keep_for_good(self._objects)
        archives = [getattr(sys.modules[module], name) for module, name in _ARCHIVES if module in sys.modules]
        # From the outside in: text may go to an archive, which may lie in another, and that in a plain file.
        for cls, finish in ((io.TextIOWrapper, "flush"), *((one, "close") for one in archives), *_BUFFERS):
            for file in tracked_instances([cls], self._objects):
                with suppress(OSError, ValueError):
                    getattr(file, finish)()
