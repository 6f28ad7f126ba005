import atexit
import gc
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path

import pynvml
import pytest
from hypothesis import settings
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.support import standin
from tests.support.kernels import Kernel, kernel_environment
from tests.support.templates import FIXED_AT_START, Template

# jsonschema imports this if it can, which takes 2 s and fills the heap that every reset in this process walks.
sys.modules.setdefault("rfc3987_syntax", None)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@cache
def real_gpus():
    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def real_process_bytes(pid):
    processes = [process for gpu in real_gpus() for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
    return sum(process.usedGpuMemory for process in processes if process.pid == pid)


def pytest_itemcollected(item):
    if {"start_kernel", "launch", "browser", "nvidia"} & set(item.fixturenames):
        item.add_marker("slow")
    if item.get_closest_marker("whole_gpu"):
        # Its time includes the wait for the longest of the other tests.
        item.add_marker(pytest.mark.timeout(900))


def pytest_collection_modifyitems(items):
    # With the quick tests last, the workers end together.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not real_gpus():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(autouse=True)
def _share_the_gpu(request):
    """Makes a test that fills the GPU wait until it is alone there."""
    if not request.node.get_closest_marker("gpu") or os.name != "posix":
        yield
        return
    import fcntl

    with Path(tempfile.gettempdir(), f"gpumagic-tests-{os.getuid()}").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if request.node.get_closest_marker("whole_gpu") else fcntl.LOCK_SH)
        yield


def _wants_plain_processes(test):
    return test.get_closest_marker("gpu") or test.get_closest_marker("all_packages")


@pytest.fixture(autouse=True)
def _start_processes_quickly(request, monkeypatch):
    """Hides optional imports from child processes: rfc3987_syntax costs a server 2 s, and ml_dtypes CuPy 1 s."""
    if _wants_plain_processes(request.node):
        return
    folders = ["everywhere"]
    # A reset takes time in proportion to the heap. Debugpy is a fifth of a kernel's, and CuPy brings in SciPy and
    # pytest for another fifth. They stay in the kernels of a Jupyter server, whose front end talks to debugpy.
    if "start_kernel" in request.fixturenames:
        folders.append("kernels")
    for folder in folders:
        monkeypatch.setenv("PYTHONPATH", str(request.getfixturevalue("absent") / folder), prepend=os.pathsep)


@pytest.fixture(scope="session")
def absent(tmp_path_factory):
    """Makes folders of modules that fail to import."""
    root = tmp_path_factory.mktemp("absent")
    source = "raise ModuleNotFoundError(f'No module named {__name__!r}', name=__name__)"
    for folder, names in {"everywhere": "ml_dtypes rfc3987_syntax", "kernels": "debugpy pytest scipy"}.items():
        (root / folder).mkdir()
        for name in names.split():
            (root / folder / f"{name}.py").write_text(source)
    return root


@pytest.fixture(scope="session")
def standin_libraries(tmp_path_factory):
    return standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture(scope="session")
def load_library(tmp_path_factory):
    """Builds a small CUDA library, and gives a cell that loads it as `native`."""
    if not shutil.which("nvcc"):
        pytest.skip("no nvcc")
    library = tmp_path_factory.mktemp("native") / "libleaky.so"
    source = Path(__file__).parent / "support/leaky.cu"
    subprocess.run(["nvcc", "-shared", "-Xcompiler", "-fPIC", "-o", library, source], check=True)
    return f"import ctypes; native = ctypes.CDLL({str(library)!r}); size = ctypes.c_size_t(64 * 2**20)"


@pytest.fixture
def nvidia(standin_libraries, tmp_path):
    return standin.StandIn(standin_libraries, tmp_path / "nvidia")


@pytest.fixture(scope="session")
def templates():
    made = {}
    yield made
    for template in made.values():
        template.close()


@pytest.fixture
def template_for(request, templates):
    """Gives the template that has done these imports, or None if this test's kernels must start from nothing."""

    def find(imports, environment):
        if sys.platform != "linux" or _wants_plain_processes(request.node):
            return None
        environment = kernel_environment(environment)
        key = (*imports, *map(environment.get, FIXED_AT_START))
        if key not in templates:
            templates[key] = Template(imports, environment)
        return templates[key]

    return find


@pytest.fixture
def start_kernel(request, template_for):
    """Starts a kernel on the "real" GPU, the "standin" driver or the "simulated" GPU.

    `preload` names modules that the test imports anyway, and that may be there before the kernel starts.
    """

    def start(kind, environment=None, load=True, preload=()):
        # A socket's path must be short.
        folder = tempfile.TemporaryDirectory(prefix="gpumagic")
        request.addfinalizer(folder.cleanup)
        settings = {}
        outside = real_process_bytes
        if kind == "real":
            assert request.node.get_closest_marker("gpu")
        elif kind == "standin":
            nvidia = request.getfixturevalue("nvidia")
            settings = nvidia.environment
            outside = nvidia.process_bytes
        else:
            shared = Path(folder.name, "gpu")
            settings = {"GPUMAGIC_SIMULATE": str(shared)}

            def outside(pid):
                return sum(int(file.read_text()) for file in shared.glob(f"{pid}.bytes"))

        settings = {**settings, **(environment or {})}
        template = template_for(["ipykernel.kernelapp", "IPython.core.debugger", *preload], settings)
        kernel = Kernel(Path(folder.name), settings, outside, template)
        request.addfinalizer(kernel.close)
        kernel.import_cp = {
            "real": "import cupy as cp",
            "standin": "import tests.support.standin.cupy_stubs; import cupy as cp",
            "simulated": "from gpumagic._simulator import arrays as cp",
        }[kind]
        if load:
            kernel.run("%load_ext gpumagic")
        return kernel

    return start


REAL = pytest.param("real", marks=pytest.mark.gpu)


def newest_only(case):
    return pytest.param(case, marks=pytest.mark.newest_only)


def _with_cp(start_kernel, kind):
    preload = ["tests.support.standin.preload"] if kind == "standin" else []
    kernel = start_kernel(kind, preload=[*preload, "gpumagic._ipython.extension", "gpumagic._ipython.commands"])
    kernel.run(f"{kernel.import_cp}\nMIB = 2**20")
    return kernel


@pytest.fixture(params=["simulated", "standin", REAL])
def any_kernel(request, start_kernel):
    """Gives a kernel on each kind of GPU, to test the contract that the simulated one shares with CuPy."""
    return _with_cp(start_kernel, request.param)


@pytest.fixture(params=["standin", REAL])
def cupy_kernel(request, start_kernel):
    return _with_cp(start_kernel, request.param)


@pytest.fixture(params=["standin", REAL])
def moving_kernel(request, start_kernel):
    """Gives a kernel with `tests.support.contents`, which can fill and read arrays without running a CUDA kernel."""
    kernel = _with_cp(start_kernel, request.param)
    kernel.run(f"from tests.support.contents import *\n{'pretend_self_test()' if request.param == 'standin' else ''}")
    return kernel


@pytest.fixture
def gpu_kernel(start_kernel):
    return _with_cp(start_kernel, "real")


@pytest.fixture
def torch_kernel(start_kernel):
    kernel = start_kernel("real")
    kernel.run("import torch\nMIB = 2**20\ndef mib(n): return torch.empty(n * MIB, dtype=torch.uint8, device='cuda')")
    return kernel


@pytest.fixture(params=["simulated", REAL])
def training_kernel(request, start_kernel):
    """Gives a kernel with `torch`, its `DEVICE`, and `cuda`, which may be an imitation of PyTorch's allocator."""
    kernel = start_kernel(request.param)
    if request.param == "real":
        kernel.run("import torch; DEVICE, cuda = 'cuda', torch.cuda")
    else:
        kernel.run(
            "import torch, tests.support.cpu_allocator; DEVICE, cuda = 'cpu', tests.support.cpu_allocator.install()"
        )
    return kernel


@pytest.fixture
def cp(tmp_path, monkeypatch):
    """Sets up a fresh simulated GPU in this process. No hook, thread or array may be left on it."""
    from gpumagic._setup.runtime import this_runtime
    from gpumagic._simulator import arrays
    from gpumagic._simulator.driver import this_driver, this_pool

    monkeypatch.setenv("GPUMAGIC_SIMULATE", str(tmp_path / "gpu"))
    # What the simulated GPU spills or offloads takes no real RAM, so the machine's must not decide a test.
    monkeypatch.setattr("gpumagic._device.host.available_bytes", lambda: 16 * 2**30)
    # An earlier test may have made the real one.
    this_runtime.cache_clear()
    finders = list(sys.meta_path)
    yield arrays
    assert not this_pool().listeners
    assert sys.meta_path == finders
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gpumagic")]
    gc.collect()
    left = this_pool().live_bytes
    for cached in (this_runtime, this_driver, this_pool):
        cached.cache_clear()
    assert not left, "an array that outlives its test would share an address with the next test's"


@pytest.fixture
def shell(cp, capsys, tmp_path, monkeypatch):
    """Starts an IPython shell in this process, on the simulated GPU. `shell.run(code)` gives what it printed."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))

    def run(code):
        capsys.readouterr()
        shell.run_cell(code, store_history=True)
        return "".join(capsys.readouterr())

    shell.run = run
    run("%load_ext gpumagic\nimport gpumagic")
    shell.push({"mib": lambda count: cp.empty(count * 2**20, "u1"), "cp": cp})
    yield shell
    shell.extension_manager.unload_extension("gpumagic")
    shell.reset()
    shell.InteractiveTB.tb = shell.last_execution_result = None
    for name in ("last_exc", "last_value", "last_traceback", "last_type"):
        vars(sys).pop(name, None)
    InteractiveShell.clear_instance()
    # These would keep every shell in the heap that later tests walk, and reset each again at exit.
    atexit.unregister(shell.atexit_operations)
    scripts = shell.magics_manager.registry.get("ScriptMagics")
    if scripts:
        atexit.unregister(scripts.kill_bg_processes)


@pytest.fixture
def mib(cp):
    return lambda count: cp.empty(count * 2**20, "u1")
