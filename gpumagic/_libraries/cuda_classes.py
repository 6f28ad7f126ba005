"""What the objects of CuPy and of CUDA's Python bindings keep in a context.

This is a list of what is known. An object of any other compiled or low-level class may hold a device address, so
nothing is moved while one is alive.
"""

import enum
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from gpumagic._core.introspection import all_subclasses, class_name, globals_of, is_within, mro_of, package_of

BINDINGS = ("cuda.bindings", "cuda.core")
PACKAGES = ("cupy", "cupyx", "cupy_backends", *BINDINGS)
_IMPORT = re.compile(r"\b(from|import) +cuda\b")
# The names of the functions and classes that make graphs.
_FOR_GRAPHS = re.compile(r"^(cu|cuda|CU)([gG]raph|StreamEndCapture)|^(Device|Graph)")
# Elsewhere a class that is written in Python holds only other objects, which are judged by themselves.
_LOW_LEVEL = (
    *("cupy.cuda", "cupy_backends", "cuda"),
    *("cupyx.cudnn", "cupyx.cusolver", "cupyx.cusparse", "cupyx.cutensor", "cupyx.distributed"),
)
_CYTHONS_OWN = ("Enum", "array", "memoryview", "_memoryviewslice")


class Binding(NamedTuple):
    """How an object depends on the context."""

    description: str  # what the user would call it
    has_address: bool = False  # it points into some array, so it does not survive compaction either


# Host data, and the arrays, pools and caches that a restart itself deals with.
_SURVIVING = {
    "cupy": "ndarray",
    "cupy._core._carray": "CIndexer Indexer",
    "cupy._core._fusion_kernel": "FusedKernel",
    "cupy._core._fusion_trace": "TraceImpl _ShapeConstraints _TraceResult _VariableCoordinator",
    "cupy._core._fusion_variable": "_AbstractDim _MemorySpace _TraceArray _TraceScalar _TraceVariable _VariableSet",
    "cupy._core._kernel": "ElementwiseKernel KernelArguments ParameterInfo _ArgInfo _Op _Ops _TypeMap ufunc",
    "cupy._core._optimize_config": "_OptimizationConfig _OptimizationContext",
    "cupy._core._reduction": "ReductionKernel _AbstractReductionKernel _SimpleReductionKernel",
    "cupy._core._routines_manipulation": "broadcast",
    "cupy._core._scalar": "CScalar",
    "cupy._core.core": "_ndarray_base",
    "cupy._core.dlpack": "DLPackMemory",
    "cupy._core.flags": "Flags",
    "cupy._core.fusion": "Fusion _FusionHistory _FusionOp _FusionVarArray _FusionVarCUDA _FusionVarScalar _Submodule",
    "cupy._core.new_fusion": "Fusion",
    "cupy._core.raw": "RawKernel RawModule",
    "cupy.cuda": "_UnavailableModule",
    "cupy.cuda._compiler_cache": "DiskKernelCacheBackend KernelCacheBackend",
    "cupy.cuda.compiler": "_NVRTCProgram",
    "cupy.cuda.device": "Device _ThreadLocalStack",
    "cupy.cuda.function": "CInt8 CInt16 CInt32 CInt64 CInt128 CNumpyArray CUIntMax",
    "cupy.cuda.memory": (
        "BaseMemory CFunctionAllocator CFunctionAllocatorMemory LockAndNoGc ManagedMemory Memory MemoryAsync "
        "MemoryAsyncPool MemoryPointer MemoryPool PooledMemory PythonFunctionAllocator PythonFunctionAllocatorMemory "
        "SingleDeviceMemoryPool SystemMemory UnownedMemory _Arena _Chunk"
    ),
    "cupy.cuda.memory_hook": "MemoryHook _ThreadLocal",
    "cupy.cuda.memory_hooks.debug_print": "DebugPrintHook",
    "cupy.cuda.memory_hooks.line_profile": "LineProfileHook MemoryFrame StackFrame",
    "cupy.cuda.pinned_memory": "PinnedMemoryPool _EventWatcher",
    "cupy.cuda.stream": "_ThreadLocal",
    "cupy.cuda.texture": "ChannelFormatDescriptor TextureDescriptor",
    "cupy.cuda.thrust": "_MemoryManager",
    "cupy.fft._cache": "PlanCache _LinkedList _Node _ThreadLocal",
    "cupy.fft._callback": "_ThreadLocal",
    "cupy.lib._polynomial": "poly1d",
    "cupy.random._bit_generator": "BitGenerator MRG32k3a Philox4x3210 XORWOW _cuRANDGenerator",
    "cupy.random._generator_api": "FeistelBijection Generator _FeistelBijectionParam",
    "cupy_backends.cuda._softlink": "SoftLink",
    "cupy_backends.cuda.api.runtime": "MemPoolProps PointerAttributes _ThreadLocal",
    "cupy_backends.cuda.libs.nccl": "NcclConfig",
    "cupy_backends.cuda.stream": "_ThreadLocal",
    "cupyx._cutensor": "Mode _Scalar",
    "cupyx.cusparse": "MatDescriptor",
    "cuda.bindings.driver": "CUdevice CUuuid",
    "cuda.bindings.nvrtc": "nvrtcProgram",
    "cuda.bindings.runtime": "cudaDeviceProp cudaUUID_t",
    "cuda.core": "ComputeCapability DeviceProperties EventOptions LaunchConfig Program ProgramOptions StreamOptions",
}
_BOUND: dict[Binding, dict[str, str]] = {
    Binding("a stream"): {
        "cupy.cuda.stream": "ExternalStream Stream _BaseStream",
        "cuda.bindings": "CUstream cudaStream_t",
        "cuda.core": "Stream _stream_holder",
    },
    Binding("an event"): {"cupy.cuda.stream": "Event", "cuda.bindings": "CUevent cudaEvent_t", "cuda.core": "Event"},
    Binding("a CUDA graph", has_address=True): {
        "cupy.cuda.graph": "Graph",
        "cuda.bindings": "CUgraph CUgraphExec cudaGraph_t cudaGraphExec_t",
        "cuda.core": "Graph GraphBuilder",
    },
    Binding("a CUDA array"): {"cupy.cuda.texture": "CUDAarray"},
    Binding("a texture"): {"cupy.cuda.texture": "TextureObject"},
    Binding("a surface"): {"cupy.cuda.texture": "SurfaceObject"},
    Binding("a texture's resource"): {"cupy.cuda.texture": "ResourceDescriptor"},
    Binding("an FFT plan"): {"cupy.cuda.cufft": "Plan1d PlanNd XtPlanNd"},
    Binding("an FFT callback", has_address=True): {
        "cupy.fft._callback": "_CallbackManager _JITCallbackManager _LegacyCallbackManager set_cufft_callbacks"
    },
    Binding("a random generator"): {"cupy.random._generator": "RandomState"},
    Binding("pinned host memory"): {"cupy.cuda.pinned_memory": "PinnedMemory PinnedMemoryPointer PooledPinnedMemory"},
    Binding("a compiled kernel"): {
        "cupy.cuda.function": "Function",
        "cuda.bindings": "CUfunction CUkernel",
        "cuda.core": "Kernel KernelAttributes KernelOccupancy",
    },
    Binding("a loaded module"): {
        "cupy.cuda.function": "LinkState Module",
        "cuda.bindings": "CUlibrary CUmodule",
        "cuda.core": "Linker ObjectCode",
    },
    Binding("a library's handle"): {
        "cupy.cuda.device": "Handle",
        "cupyx._cutensor": (
            "CutensorHandle MgContractionDescriptor MgContractionFind MgContractionPlan MgCopyDescriptor MgCopyPlan "
            "MgHandle MgTensorDescriptor OperationDescriptor Plan PlanPreference TensorDescriptor"
        ),
    },
    Binding("a handle of the context"): {
        "cuda.bindings": "CUcontext CUmemoryPool cudaMemPool_t",
        "cuda.core": "Context Device DeviceMemoryResource",
    },
    Binding("an NCCL communicator"): {"cupy_backends.cuda.libs.nccl": "NcclCommunicator"},
    Binding("a device address"): {"cuda.bindings": "CUdeviceptr"},
    Binding("an mdspan", has_address=True): {"cupy._core._carray": "mdspan"},
    Binding("an argument for a CUDA kernel", has_address=True): {
        "cupy._core._carray": "CArray",
        "cupy.cuda.function": "CIntptr CPointer",
    },
    Binding("a cuSPARSE descriptor", has_address=True): {
        "cupyx.cusparse": "BaseDescriptor DnMatDescriptor DnVecDescriptor SpMatDescriptor SpVecDescriptor",
        "cupy_backends.cuda.libs.cusparse": (
            "CooAoSAttributes CooAttributes CsrAttributes DnMatAttributes DnMatBatchAttributes DnVecAttributes "
            "SpVecAttributes"
        ),
    },
}
GRAPH = Binding("a CUDA graph", has_address=True)
ADDRESS = Binding("a device address")


def _bindings_by_class() -> dict[tuple[str, str], Binding | None]:
    """Maps each listed class's module and name to its binding, or to None if its instances survive."""
    known = {}
    for binding, classes in ((None, _SURVIVING), *_BOUND.items()):
        for module, names in classes.items():
            for name in names.split():
                known[module, name] = binding
    return known


_KNOWN = _bindings_by_class()


def _keys(cls: type) -> tuple[tuple[str, str], tuple[str, str]]:
    """Gives the two keys under which a class may be listed.

    CUDA's bindings move their classes between modules, so those are listed by package.
    """
    module = package_of(cls)
    name = class_name(cls)
    package = ".".join(module.split(".")[:2]) if is_within(module, ("cuda",)) else module
    return (module, name), (package, name)


def _is_plain_python(cls: type) -> bool:
    module = sys.modules.get(package_of(cls))
    is_source = module is not None and str(globals_of(module).get("__file__")).endswith(".py")
    return is_source and not is_within(package_of(cls), _LOW_LEVEL) and not hasattr(cls, "__del__")


def is_known(cls: type) -> bool:
    name = class_name(cls)
    return (
        any(key in _KNOWN for key in _keys(cls))
        or issubclass(cls, BaseException | enum.Enum | int | type)
        or name in _CYTHONS_OWN
        or name.lower().startswith("__pyx_")
        or _is_plain_python(cls)
    )


def binding_of(cls: type) -> Binding | None:
    """Says how a class's instances depend on the context, or gives None if they survive it.

    A class of the user's is judged by the library's class that it derives from.
    """
    base = next((ancestor for ancestor in mro_of(cls) if is_within(package_of(ancestor), PACKAGES)), None)
    if base is None:
        return None
    if not is_known(base):
        description = f"a {package_of(base)}.{class_name(base)}, which may hold an address or a handle"
        return Binding(description, has_address=True)
    return next((_KNOWN[key] for key in _keys(base) if key in _KNOWN), None)


def library_classes(packages: tuple[str, ...] = PACKAGES) -> list[type]:
    """Lists the classes of these packages that have been imported."""
    return [cls for cls in all_subclasses([object]) if is_within(package_of(cls), packages)]


def graph_classes(*packages: str) -> list[type]:
    """Lists the classes of CUDA graphs that these packages have, as far as they have been imported."""
    classes = (cls for cls in type.__subclasses__(object) if is_within(package_of(cls), packages))
    return [cls for cls in classes if any(_KNOWN.get(key) == GRAPH for key in _keys(cls))]


def ids_of_constants() -> set[int]:
    """Gives the ids of the objects that the bindings make when they are imported, such as their default streams."""
    modules = [module for name, module in list(sys.modules.items()) if is_within(name, BINDINGS)]
    return {id(value) for module in modules for value in vars(module).values()}


def are_bindings_in_use(cells: Sequence[str], packages: tuple[str, ...]) -> bool:
    """Says whether a cell imports the bindings, or a module outside these packages has them among its globals."""
    if any(_IMPORT.search(cell) for cell in cells):
        return True
    modules = {name: module for name, module in list(sys.modules.items()) if issubclass(type(module), ModuleType)}
    part_ids = set()
    for name, module in modules.items():
        if name == "cuda" or is_within(name, BINDINGS):
            part_ids.add(id(module))
            parts = [value for key, value in list(globals_of(module).items()) if _FOR_GRAPHS.search(key)]
            part_ids.update(map(id, filter(callable, parts)))
    for name, module in modules.items():
        if is_within(name, ("cuda", "gpumagic", *packages)):
            continue
        if not part_ids.isdisjoint(map(id, list(globals_of(module).values()))):
            return True
    return False


def address_classes() -> list[type]:
    """Lists the classes of CUDA's bindings that are a device address, or may hold one of any library's array."""
    bindings = ((cls, binding_of(cls)) for cls in library_classes(BINDINGS))
    return [cls for cls, binding in bindings if binding and (binding.has_address or binding == ADDRESS)]


def core_classes(*names: str) -> list[type]:
    """Lists the classes of cuda.core with these names, if it has been imported."""
    if "cuda.core" not in sys.modules:
        return []
    wanted = {("cuda.core", name) for name in names}
    return [cls for cls in type.__subclasses__(object) if _keys(cls)[1] in wanted]
