"""A version of a library that lacks one of the private names which its adapter uses."""

import inspect
import sys
import types
from functools import reduce
from pathlib import Path
from unittest import mock

import pytest

import gpumagic
from gpumagic._device.protocols import Unavailable
from gpumagic._libraries.imported import ImportedLibraries
from gpumagic._libraries.protocol import Libraries
from gpumagic._libraries.watching import Detail
from gpumagic._setup.runtime import this_runtime
from tests.support.ledgers import sizes

MIB = 2**20
CUPY_WITHOUT = """
import types
from gpumagic._libraries.imported import ImportedLibraries
from gpumagic._setup.runtime import this_runtime
real = cp.cuda.memory
def go_without(name):
    cp.cuda.memory = types.SimpleNamespace(**{key: value for key, value in vars(real).items() if key != name})
    this_runtime().libraries = ImportedLibraries()
a = cp.empty(8 * MIB, "u1")
"""


def test_cupy(cupy_kernel):
    cupy_kernel.run(CUPY_WITHOUT)
    for name, is_named in [
        ("_get_thread_local_allocator", True),
        ("PooledMemory", False),
        ("SingleDeviceMemoryPool", False),
    ]:
        first, second = (cupy_kernel.attempt(cell) for cell in (f"go_without({name!r})\n%gpumem -q", "%%gpumem\n6 * 7"))
        assert (first.status, second.result) == ("ok", "42")
        assert (first.text + second.text).count("gpumagic could not") == 1, name
        assert name in first.text + second.text
        cupy_kernel.run("%%gpumem\npass")
        assert ("a" in cupy_kernel.rows()) == is_named


class Only(Libraries):
    def __init__(self, *libraries):
        self._libraries = list(filter(None, libraries))

    def __call__(self):
        return self._libraries


def without(monkeypatch, library, path):
    if path != "nothing":
        *owners, name = path.split(".")
        monkeypatch.delattr(reduce(getattr, owners, library), name)


def in_place_of(real, fake):
    """The fake, which now refuses the arguments that the real function would."""
    signature = inspect.signature(real)

    def call(*arguments, **keywords):
        signature.bind(*arguments, **keywords)
        return fake(*arguments, **keywords)

    return call


def our_warnings(caught):
    return [str(warning.message) for warning in caught if "gpumagic" in str(warning.message)]


@pytest.fixture
def torch(cp):
    cp.empty(1)
    return pytest.importorskip("torch")


def adapter_of(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpumagic._libraries.imported.ADAPTERS", {name: name.partition(".")[0]})
        return next(iter(ImportedLibraries()()), None)


@pytest.mark.parametrize(
    "path", ["_C._DisableTorchDispatch", "_C._FunctionBase", "_C._autograd.SavedTensor", "_C._storage_Use_Count"]
)
def test_pytorch_still_names_tensors(torch, monkeypatch, recwarn, path):
    weights = torch.ones(MIB, requires_grad=True)
    variables = {"weights": weights, "loss": weights.tanh().sum()}
    without(monkeypatch, torch, path)
    adapter = adapter_of("torch")
    # CPU tensors stand in for the GPU's. They have no pool whose unexplained bytes would start the search.
    adapter.devices_of = lambda tensors: [0] * len(tensors)
    monkeypatch.setattr(this_runtime(), "libraries", lambda: [adapter])
    monkeypatch.setattr("gpumagic._snapshot.search._is_unexplained", lambda _: True)
    monkeypatch.setattr("gpumagic._snapshot.allocations._ALIGNED_BITS", 6)  # PyTorch aligns CPU tensors to 64 bytes
    assert sizes(variables, quick=True)["weights"] == 4
    assert adapter.references.are_all_users([weights]) is (path != "_C._storage_Use_Count")
    assert len(our_warnings(recwarn)) == (path == "_C._storage_Use_Count")


def test_a_library_that_cannot_be_read_safely_is_unknown(torch, monkeypatch):
    without(monkeypatch, torch, "_C.DisableTorchFunction")
    with pytest.warns(RuntimeWarning, match="could not read this version of torch"):
        adapter = adapter_of("torch")
    assert (adapter.has_used_gpu(), adapter.caches.pinned_bytes()) == (None, None)
    assert "cannot read the counters of this version of PyTorch" in adapter.why_uncounted([])


def test_the_adapter_for_reading_beside_threads_reads_no_gradient(torch):
    weight = torch.ones(1, requires_grad=True)
    weight.grad = weight * 2
    adapter = adapter_of("torch")
    assert len(adapter.references.native_cycles([weight])) == 1
    assert not adapter.beside_threads().references.native_cycles([weight])
    weight.grad = None


def test_a_graph_of_any_accelerator_is_a_graph(torch):
    assert torch.accelerator.Graph in adapter_of("torch").cuda_objects.graph_types()


def test_a_rocm_build_is_not_told_about_containers(torch, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    monkeypatch.setattr(this_runtime(), "libraries", Only(adapter_of("torch")))
    monkeypatch.setattr(this_runtime().driver, "contexts", dict)
    monkeypatch.setattr(this_runtime().gpu_monitor, "gpus", mock.Mock(side_effect=Unavailable("needs `--gpus all`")))
    assert gpumagic.snapshot().no_gpu_reason == "this PyTorch is built for ROCm, and only NVIDIA GPUs are supported"


@pytest.fixture
def cuda(torch, monkeypatch):
    """PyTorch's CUDA functions, as far as the adapter calls them, with 4 MiB in use below an earlier peak."""
    state = types.SimpleNamespace(is_recording=False, is_started=True, queued=[])
    figures = {"all": {"current": 4 * MIB, "peak": 8 * MIB, "allocated": 1, "freed": 0}}
    declared = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    for owner, functions in {
        torch.cuda: {
            "is_initialized": lambda: state.is_started,
            "_lazy_call": state.queued.append,
            "get_allocator_backend": lambda: "native",
            "memory_stats_as_nested_dict": lambda _: dict.fromkeys(
                ("reserved_bytes", "allocated_bytes", "allocation"), figures
            ),
            "host_memory_stats_as_nested_dict": lambda: {"allocated_bytes": {"current": 0}},
            "memory_snapshot": lambda include_traces: [],
        },
        torch.cuda.memory: {
            "_record_memory_history": lambda what, *_, **__: setattr(state, "is_recording", bool(what))
        },
        torch._C: {
            "_cuda_isHistoryEnabled": lambda: state.is_recording,
            **dict.fromkeys(("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"), print),
            "_cuda_clearCublasWorkspaces": print,
        },
    }.items():
        for name, function in functions.items():
            if owner is torch._C:
                # The CPU build lacks these, but declares them.
                assert f"def {name}(" in declared
                monkeypatch.setattr(owner, name, function, raising=False)
            elif name == "memory_snapshot":
                # The adapter reads this one's code for the argument, which a wrapper would hide.
                assert "include_traces" in owner.memory_snapshot.__code__.co_varnames
                monkeypatch.setattr(owner, name, function)
            else:
                monkeypatch.setattr(owner, name, in_place_of(getattr(owner, name), function))
    return state


@pytest.mark.parametrize(
    ("path", "records", "warning_count"),
    [
        ("nothing", True, 0),
        ("_C._cuda_record_memory_history_legacy", True, 0),
        ("_C._cuda_record_memory_history", False, 0),
        ("_C._cuda_isHistoryEnabled", False, 0),
        ("cuda.memory._record_memory_history", False, 0),
        ("cuda.memory._snapshot", False, 0),
        ("_C._cuda_clearCublasWorkspaces", True, 1),
        ("cuda.memory_snapshot", True, 1),
    ],
)
def test_pytorchs_allocator(torch, cuda, monkeypatch, recwarn, path, records, warning_count):
    without(monkeypatch, torch, path)
    adapter = adapter_of("torch")
    monkeypatch.setattr(this_runtime(), "libraries", Only(adapter))
    for _ in range(2):
        with gpumagic.measure(lines=True) as measured:
            assert cuda.is_recording is records
        assert not cuda.is_recording
        assert measured.report.gpus[0].delta_bytes == 0
    assert len(our_warnings(recwarn)) == warning_count


def test_watches_before_pytorch_starts_do_not_pile_up(torch, cuda):
    cuda.is_started, adapter = False, adapter_of("torch")
    for _ in range(3):
        adapter.watch([], Detail.EVENTS, None).stop([])
    watch = adapter.watch([], Detail.EVENTS, None)
    (start,) = cuda.queued
    cuda.is_started = True
    start()
    assert cuda.is_recording
    watch.stop([])
    assert not cuda.is_recording


def _module(name, **names):
    module = types.ModuleType(name)
    vars(module).update(__file__=name, **names)
    return module


@pytest.mark.parametrize("name", ["jax", "tensorflow", "numba.cuda", "rmm"])
@pytest.mark.parametrize("can_be_adopted", [False, True])
def test_the_other_libraries(mib, monkeypatch, recwarn, name, can_be_adopted):
    """Each has only what its adapter takes at the start, or not even that."""
    bare, kept = types.SimpleNamespace, [mib(2)]
    array = type("Array", (), {})
    at_start = {
        "jax": {"errors": bare(JaxRuntimeError=RuntimeError), "live_arrays": list},
        "tensorflow": {"config": bare()},
        "numba.cuda": {"cudadrv": bare(driver=bare(), devicearray=bare(DeviceNDArrayBase=array))},
        "rmm": {"mr": bare(), "DeviceBuffer": array},
    }
    monkeypatch.setitem(sys.modules, name, _module(name, **at_start[name] if can_be_adopted else {}))
    for private in ("jax._src.xla_bridge", "jax._src.array", "tensorflow.python.eager.context"):
        monkeypatch.setitem(sys.modules, private, _module(private, ArrayImpl=array))
    monkeypatch.setattr(this_runtime(), "libraries", Only(*this_runtime().libraries(), adapter_of(name)))
    for _ in range(2):
        with gpumagic.measure() as measured:
            kept.append(array())
    assert len(our_warnings(recwarn)) == 1
    assert measured.report.gpus[0].peak_bound_bytes is None
    assert [(row.name, row.size_bytes) for row in measured.report.gpus[0].after.rows[:1]] == [("kept", 2 * MIB)]
