"""Decides whether the CUDA context can be restarted, without touching anything."""

import gc
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpumagic._core.errors import Refused
from gpumagic._core.introspection import is_within
from gpumagic._core.units import format_list, format_size
from gpumagic._device.host import pinned_allocations
from gpumagic._device.mappings import libraries_using_cuda
from gpumagic._freeing.checks import lack_of_host_ram
from gpumagic._freeing.plan import Request
from gpumagic._heap.roots import Namespace, Roots
from gpumagic._libraries.moving import Blocker, Inventory, Mover, StatefulModule
from gpumagic._moving.blockers import Obstacle, as_list, find_holders, inventory_for, way_to_free_all
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import is_runners
from gpumagic._snapshot.holder_rows import RowKey
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker

# These make CUDA handles as soon as they are used. Without an adapter, nothing shows whether they have been.
_OTHER_LIBRARIES = {
    "pycuda.driver": "PyCUDA",
    "warp": "Warp",
    "taichi": "Taichi",
    "tensorrt": "TensorRT",
    "nvidia.dali": "DALI",
    "cuquantum": "cuQuantum",
    "nvmath": "nvmath",
}
_DELETE = "Delete these, or add their names to `%gpureset --context`, and make them again afterwards."


class Permission(NamedTuple):
    """The terms on which the context can be restarted."""

    leftovers: list[RowKey]  # the outputs and the traceback that have to go first
    overridden: list[str]  # the native libraries that --force accepted


class _Examination(NamedTuple):
    """What one inventory showed. It refers to none of the user's objects."""

    problems: list[str]
    obstacles: list[Obstacle]
    leftovers: list[RowKey]
    size: int


def _refuse(obstacles: Sequence[object], *advice: str) -> Refused:
    unique_advice = " ".join(filter(None, dict.fromkeys(advice)))
    lines = f"{as_list(obstacles)}\n{unique_advice}"
    return Refused(f"The CUDA context cannot be restarted safely, so nothing was touched:{lines}")


def check_restart(
    runtime: Runtime, namespace: Namespace, request: Request, mover: Mover, ordinals: Collection[int]
) -> Permission:
    """Gives the terms on which the context can be restarted, or raises `Refused`."""
    other_libraries = list(_other_libraries(runtime, mover))
    if other_libraries:
        raise _refuse(other_libraries, way_to_free_all(runtime, namespace))
    if any(map(runtime.offloaded_from, ordinals)):
        raise _refuse(["some arrays are offloaded or have spilled"], "`%gpuoffload --undo` brings them back.")
    if runtime.tracing_natively:
        raise _refuse(["native allocations are being traced"], "Run it outside the measured cell.")
    found = _examine(runtime, namespace, request, mover, ordinals)
    # What has no name may be garbage, which only collecting it can show.
    if not all(obstacle.path for obstacle in found.obstacles):
        collected = gc.collect()
        if collected:
            found = _examine(runtime, namespace, request, mover, ordinals)
    if found.problems or found.obstacles:
        remedies = [_DELETE if obstacle.path else obstacle.remedy for obstacle in found.obstacles]
        raise _refuse([*found.problems, *found.obstacles], *remedies, way_to_free_all(runtime, namespace))
    lack = lack_of_host_ram(found.size)
    if lack:
        # Parking is not suggested here, since it needs even more.
        raise _refuse([lack], "Delete some arrays first.")
    unknown = _unknown_libraries(runtime)
    if unknown and not request.force:
        raise _refuse(
            [f"{name} may use CUDA, and would be left with dangling handles and addresses" for name in unknown],
            "Add `--force` if it keeps nothing on the GPU that it will use again.",
            way_to_free_all(runtime, namespace),
        )
    return Permission(found.leftovers, unknown)


def _other_libraries(runtime: Runtime, mover: Mover) -> Iterator[str]:
    uses = {library.name: library.has_used_gpu() for library in runtime.libraries() if library.name != mover.name}
    known = tuple(package for library in runtime.libraries() for package in library.packages)
    for module, name in _OTHER_LIBRARIES.items():
        if module in sys.modules and not is_within(module, known):
            uses[name] = None
    for name, has_used in uses.items():
        if has_used is not False:
            use = "has used" if has_used else "is imported and may have used"
            yield f"the {name} library {use} the GPU, and does not survive a restart of the CUDA context"


def _unknown_libraries(runtime: Runtime) -> list[str]:
    if sys.platform != "linux":
        return ["a native library (they cannot be listed on this platform)"]
    packages = ["cuda.bindings", *(package for library in runtime.libraries() for package in library.packages)]
    modules = filter(None, map(sys.modules.get, packages))
    folders = [Path(folder).resolve() for module in modules for folder in vars(module).get("__path__", ())]
    return [path.name for path in libraries_using_cuda(folders)]


def _examine(
    runtime: Runtime, namespace: Namespace, request: Request, mover: Mover, ordinals: Collection[int]
) -> _Examination:
    with inventory_for("restart the CUDA context", runtime, namespace, mover) as inventory:
        problems = list(_problems(runtime, mover, inventory, ordinals))
        blockers = inventory.context_blockers(ordinals)
        unowned = 0
        for ordinal in ordinals:
            with runtime.driver.use_device(ordinal):
                blockers += _module_blockers(runtime, namespace.roots(), request, inventory.stateful_modules(ordinal))
                unowned = max(unowned, inventory.unowned_bytes(ordinal))
        obstacles, leftovers = find_holders(runtime, namespace.roots(), request, blockers, inventory.caches())
        if unowned and not (problems or obstacles):
            problems = [f"{format_size(unowned)} of {mover.name}'s pools is in use by something that was not found"]
        size = sum(block.size for ordinal in ordinals for block in inventory.blocks(ordinal))
        return _Examination(problems, obstacles, leftovers, size)


def _problems(runtime: Runtime, mover: Mover, inventory: Inventory, ordinals: Collection[int]) -> Iterator[str]:
    yield from inventory.context_obstacles(ordinals)
    if inventory.is_used_by_other_threads():
        yield f"another thread has used {mover.name}{_users_threads()}; let it end"
    known = inventory.pinned_addresses()
    with runtime.driver.use_device(next(iter(ordinals))):
        size = sum(size for address, size in pinned_allocations() if address not in known)
    if size:
        yield f"{format_size(size)} of pinned host memory, such as a tensor's from `pin_memory()`, would be destroyed"


def _module_blockers(
    runtime: Runtime, roots: Roots, request: Request, modules: Sequence[StatefulModule]
) -> Iterator[Blocker]:
    """Gives a blocker for each module that has state.

    A library may keep a module after its last CUDA kernel has gone, for the next one with the same source.
    So the loss of its globals is accepted only if the user names it, or has deleted it since a refusal named it.
    """
    named = [root.values[0] for root in roots.entries if request.deletes(root)]
    finder = TypeMatcher(tuple({type(owner) for module in modules for owner in module.blocker.objects}))
    walker = Walker([finder], Reach.USER_CODE, runtime.settings.walk_limit, roots.bookkeeping)
    going = walker.walk(named).seen if modules else set()
    for handle, blocker in modules:
        if blocker.objects:
            runtime.refused_modules.add(handle)
        owner_ids = set(map(id, blocker.objects))
        is_certain = going.isdisjoint(owner_ids) if owner_ids else handle not in runtime.refused_modules
        yield blocker._replace(is_certain=is_certain)


def _users_threads() -> str:
    def is_users(thread: threading.Thread) -> bool:
        target = vars(thread).get("_target")
        origins = (type(thread).__module__, str(getattr(target, "__module__", "")))
        if thread is threading.current_thread():
            return False
        return not any(map(is_runners, origins))

    names = [thread.name for thread in threading.enumerate() if is_users(thread)]
    if not names:
        return ""
    prefix = "one of " if len(names) > 1 else ""
    return f" ({prefix}{format_list(names)})"
