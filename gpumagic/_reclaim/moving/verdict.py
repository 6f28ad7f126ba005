"""Decides whether the context can be restarted, without touching anything."""

import gc
import sys
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gpumagic._device.native_libraries import libraries_using_cuda
from gpumagic._device.pinned import pinned_allocations
from gpumagic._errors import Refused
from gpumagic._libraries.cupy.modules import Modules, StatefulModule
from gpumagic._libraries.cupy.pools import ASYNC, NAME
from gpumagic._libraries.cupy.state import State
from gpumagic._libraries.cupy.storage import Block, Storage
from gpumagic._measure.finder import Finder
from gpumagic._measure.gauges import read_pools
from gpumagic._measure.heap import collector_paused, is_frozen, listed_objects
from gpumagic._measure.ledger import take_census
from gpumagic._measure.machine import Machine
from gpumagic._measure.roots import Namespace, Roots
from gpumagic._measure.walk import Reach, Walker
from gpumagic._reclaim.moving.scan import Scan
from gpumagic._reclaim.moving.suspects import NAMELESS, Suspect, find_holders, find_suspects
from gpumagic._reclaim.plan import Request
from gpumagic._reclaim.safety import lack_of_host_ram, may_park
from gpumagic._records.ledger import Kind
from gpumagic._units import format_list, format_size

_KNOWN_VERSIONS = ("13.", "14.")
# These make CUDA handles as soon as they are used, and show no sign of it.
_OTHER_LIBRARIES = {
    "pycuda.driver": "PyCUDA",
    "warp": "Warp",
    "taichi": "Taichi",
    "tensorrt": "TensorRT",
    "nvidia.dali": "DALI",
    "cuquantum": "cuQuantum",
    "nvmath": "nvmath",
}
_KERNELS_THREADS = ("ipykernel", "IPython", "gpumagic", "pydevd", "_pydev", "debugpy")
_DELETE = "Delete these, as with `%gpureset --context NAME`, and make them again afterwards."
_MEMO = "CuPy's cache of compiled kernels"
_MOST_LISTED = 6


class Verdict(NamedTuple):
    leftovers: list[tuple[Kind, str]]  # the kinds and names of the outputs and traceback that have to go first
    overridden: list[str]  # the native libraries that --force accepted


class _Findings(NamedTuple):
    obstacles: list[str]
    advice: str
    leftovers: list[tuple[Kind, str]]


def _way_to_free_all(machine: Machine, namespace: Namespace) -> str:
    if may_park(machine, take_census(machine, namespace, quick=True).ledgers):
        return "`%gpupark` frees all of the GPU and keeps everything."
    return "Parking is not possible here, but restarting the Jupyter kernel frees all of the GPU."


def as_list(obstacles: Sequence[str]) -> str:
    unique = list(dict.fromkeys(obstacles))
    more = [f"and {len(unique) - _MOST_LISTED:,} more"] * (len(unique) > _MOST_LISTED)
    return "".join(f"\n  - {one}" for one in (*unique[:_MOST_LISTED], *more))


def _refuse(obstacles: Sequence[str], advice: str) -> Refused:
    return Refused(f"The context cannot be restarted safely, so nothing was touched:{as_list(obstacles)}\n{advice}")


@contextmanager
def expected_internals(machine: Machine, namespace: Namespace, cupy: Any, task: str) -> Iterator[None]:
    try:
        if not (cupy.__version__.startswith(_KNOWN_VERSIONS) and Storage(cupy).can_repoint()):
            raise ValueError("only versions 13 and 14 are known")
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"CuPy {cupy.__version__} is not built as expected ({error}), so {task} is not safe."
        raise Refused(f"{problem} {_way_to_free_all(machine, namespace)}") from None


def is_cupy_frozen(cupy: Any) -> bool:
    """What only compiled code holds cannot be found in a frozen heap."""
    return is_frozen(cupy.add, listed_objects())


def scan_cupy(storage: Storage, state: State) -> Scan:
    return Scan([*storage.classes, *state.classes])


def introduce_pools(machine: Machine, scan: Scan, storage: Storage) -> None:
    """The adapter reads and releases only the pools that it has met."""
    for library in machine.libraries():
        if library.name == NAME:
            library.inspect(scan.find([storage.whole_pool]), False)


def judge(machine: Machine, namespace: Namespace, request: Request, cupy: Any, ordinals: Collection[int]) -> Verdict:
    """Raises `Refused`. `cupy` is None where it is not in use."""
    if others := list(_other_libraries(machine)):
        raise _refuse(others, _way_to_free_all(machine, namespace))
    if machine.tracing_natively:
        raise _refuse(["native allocations are being traced"], "Run it outside the measured cell.")
    leftovers = [] if cupy is None else _judge_cupy(machine, namespace, request, cupy, ordinals)
    if cupy is None and (pinned := list(_foreign_pinned_memory(machine, ordinals, ()))):
        raise _refuse(pinned, _way_to_free_all(machine, namespace))
    unknown = _unknown_libraries(machine)
    if unknown and not request.force:
        advice = "Add `--force` if it keeps nothing on the GPU that it will use again."
        raise _refuse(
            [f"{name} may use CUDA, and would be left with dangling handles and addresses" for name in unknown],
            f"{advice} {_way_to_free_all(machine, namespace)}",
        )
    return Verdict(leftovers, unknown)


def _other_libraries(machine: Machine) -> Iterator[str]:
    uses = {library.name: library.has_used_gpu() for library in machine.libraries() if library.name != NAME}
    uses |= {name: None for module, name in _OTHER_LIBRARIES.items() if module in sys.modules}
    for name, has_used in uses.items():
        if has_used is not False:
            use = "has used" if has_used else "is imported and may have used"
            yield f"the {name} library {use} the GPU, and only CuPy survives a restart of the CUDA context"


def _unknown_libraries(machine: Machine) -> list[str]:
    if sys.platform != "linux":
        return ["a native library (they cannot be listed on this platform)"]
    packages = ["cuda.bindings", *(package for library in machine.libraries() for package in library.packages)]
    modules = filter(None, map(sys.modules.get, packages))
    folders = [Path(folder).resolve() for module in modules for folder in vars(module).get("__path__", ())]
    return [path.name for path in libraries_using_cuda(folders)]


def _judge_cupy(
    machine: Machine, namespace: Namespace, request: Request, cupy: Any, ordinals: Collection[int]
) -> list[tuple[Kind, str]]:
    def look() -> _Findings:
        with collector_paused(), expected_internals(machine, namespace, cupy, "a restart"):
            return _examine_cupy(machine, namespace, request, cupy, ordinals)

    findings = look()
    # What has no name may be garbage, which only collecting it can show.
    if any(one.startswith(NAMELESS) for one in findings.obstacles) and gc.collect():
        findings = look()
    if findings.obstacles:
        raise _refuse(findings.obstacles, f"{findings.advice} {_way_to_free_all(machine, namespace)}".strip())
    return findings.leftovers


def _examine_cupy(
    machine: Machine, namespace: Namespace, request: Request, cupy: Any, ordinals: Collection[int]
) -> _Findings:
    storage, state = Storage(cupy), State(cupy)
    scan = scan_cupy(storage, state)
    if is_cupy_frozen(cupy):
        return _Findings(["`gc.freeze()` hides CuPy's objects"], "Call `gc.unfreeze()`, then try again.", [])
    obstacles = [
        f"CuPy has used {name}, whose handles it keeps for good" for name in state.extensions_in_use(scan.find)
    ]
    if state.is_used_by_other_threads(scan.find):
        obstacles.append(f"another thread has used CuPy{_users_threads()}; let it end")
    obstacles += _foreign_pinned_memory(machine, ordinals, state.pinned_addresses(scan.find))
    if any(map(state.has_chosen_stream, ordinals)):
        obstacles.append("the current stream is not the default one; call `cupy.cuda.Stream.null.use()`")
    introduce_pools(machine, scan, storage)
    blocks = [block for block in storage.blocks(scan.find([storage.pointer])) if block.ordinal in ordinals]
    caches, leftovers, advice = [*state.caches(scan.find), state.random_states()], [], ""
    suspects = find_suspects(scan, storage, state, caches, ordinals)
    for ordinal in ordinals:
        with machine.driver.entered(ordinal):
            machine.driver.synchronize(ordinal)
            modules = Modules(cupy, state, scan.find, ordinal).with_state()
        suspects += _module_suspects(machine, namespace.roots(), request, modules)
    if suspects:
        holders = find_holders(machine, namespace.roots(), request, suspects, caches)
        obstacles += holders.obstacles
        leftovers = [(root.kind, root.name) for root in holders.leftovers]
        advice = _DELETE if any(one.startswith("`") for one in holders.obstacles) else ""
        if any(one.startswith(_MEMO) for one in holders.obstacles):
            advice += " If those values can go, call `cupy.clear_memo()`."
    obstacles = obstacles or list(_unowned_bytes(machine, scan, storage, blocks, ordinals))
    if not obstacles and (lack := lack_of_host_ram(sum(block.size for block in blocks))):
        # Not a finding, since those suggest parking, which needs even more.
        raise _refuse([lack], "Delete some arrays first.")
    return _Findings(obstacles, advice, leftovers)


def _foreign_pinned_memory(machine: Machine, ordinals: Collection[int], cupys: Collection[int]) -> Iterator[str]:
    with machine.driver.entered(next(iter(ordinals))):
        size = sum(size for address, size in pinned_allocations() if address not in cupys)
    if size:
        yield (
            f"{format_size(size)} of pinned host memory that is not CuPy's, such as that of a tensor from "
            "`pin_memory()`, would be destroyed"
        )


def _module_suspects(
    machine: Machine, roots: Roots, request: Request, modules: Sequence[StatefulModule]
) -> Iterator[Suspect]:
    """CuPy keeps a module after its last kernel has gone, and a new kernel with the same source finds its values.

    So its going is accepted only if the user names it, or has deleted it since a refusal did.
    """
    named = [root.values[0] for root in roots.entries if root.kind == Kind.VARIABLE and root.name in request.names]
    finder = Finder(tuple({type(owner) for module in modules for owner in module.owners}))
    going = Walker([finder], Reach.USER_CODE, machine.settings.walk_limit, roots.bookkeeping).walk(named).seen
    for handle, variables, owners in modules:
        is_accepted = not going.isdisjoint(map(id, owners)) if owners else handle in machine.refused_modules
        if owners:
            machine.refused_modules.add(handle)
        state = f"device globals that have changed ({format_list(variables)})" if variables else "an unreadable image"
        yield Suspect(f"a module with {state}", owners, not is_accepted, _MEMO)


def _users_threads() -> str:
    def is_users(thread: threading.Thread) -> bool:
        origins = (type(thread).__module__, str(getattr(vars(thread).get("_target"), "__module__", "")))
        return thread is not threading.current_thread() and not any(one.startswith(_KERNELS_THREADS) for one in origins)

    names = [thread.name for thread in threading.enumerate() if is_users(thread)]
    return f" ({'one of ' * (len(names) > 1)}{format_list(names)})" if names else ""


def _unowned_bytes(
    machine: Machine, scan: Scan, storage: Storage, blocks: Sequence[Block], ordinals: Collection[int]
) -> Iterator[str]:
    found = Counter[int]()
    for memory in storage.memories(scan.find):
        found[id(storage.pool_of(memory))] += memory.size
    missing = sum(pool.used_bytes() - found[id(pool)] for pool in scan.find([storage.pool]))
    for ordinal in ordinals:
        live = sum(pool.live_bytes for pool in read_pools(machine, ordinal) if pool.name == ASYNC)
        # The driver rounds each size up.
        known = sum(block.size + -block.size % 512 for block in blocks if block.is_async and block.ordinal == ordinal)
        missing += max(0, live - known)
    if missing > 0:
        yield f"{format_size(missing)} of CuPy's pools is in use by something that was not found"
