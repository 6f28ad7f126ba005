"""Lets go of an out-of-memory error, whose traceback holds all that the failed call had allocated."""

import gc

from gpumagic._heap.roots import Namespace
from gpumagic._oom.diagnose import find_failed_allocation
from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind


def collect_garbage(runtime: Runtime) -> None:
    for library in runtime.libraries():
        library.references.release_stray_frames()
    gc.collect()


def _names_of_tracebacks(runtime: Runtime, namespace: Namespace) -> list[str]:
    names = []
    for root in namespace.roots().entries:
        errors = [value for value in root.values if root.kind == Kind.TRACEBACK and isinstance(value, BaseException)]
        if any(find_failed_allocation(runtime, error) for error in errors):
            names.append(root.name)
    return names


def drop_out_of_memory_traceback(runtime: Runtime, namespace: Namespace) -> bool:
    """Drops the last traceback if it is that of an out-of-memory error, and says whether it was.

    If it was, garbage has been collected too.
    """
    names = _names_of_tracebacks(runtime, namespace)
    if names:
        namespace.drop(Kind.TRACEBACK, names)
        # It is in a cycle with its frames.
        collect_garbage(runtime)
    return bool(names)
