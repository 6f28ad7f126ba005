"""Checks the set-up. It imports no array library, and never initialises CUDA.

Versions come from metadata, so that nothing is imported. Advice names packages and not extras, since gpumagic itself is
installed from source or a wheel.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from packaging.version import InvalidVersion, Version
from traitlets.config import Application, Config
from traitlets.config.loader import LazyConfigValue

from gpumagic._core.units import LEAST_RESERVE, checked_reserve, format_list, format_size, means_off
from gpumagic._device.checkpoint import has_checkpoints
from gpumagic._device.host import available_bytes
from gpumagic._device.processes import sees_host_pids
from gpumagic._libraries.imported import ADAPTERS, adapter_class
from gpumagic._libraries.spilling import FIRST_TORCH_TO_SPILL, LARGEST_SHARE
from gpumagic._records.status import Check, Diagnosis
from gpumagic._setup.gpu_monitor import open_monitor
from gpumagic._setup.settings import SECTION, file_that_sets, problems_in
from gpumagic._status import GpuReading, Reading, read_once

_FIRST_GOOD_IN_CONTAINERS = (565, 57)
_FIRST_TO_PARK = 570
# The first driver that runs each major version of CUDA.
FIRST_DRIVERS = {12: 525, 13: 580}

INSTALL_LAB = "run `pip install 'jupyterlab>=4' numpy`, which is what the lab extra brings"
REINSTALL = "run the pip command that installed gpumagic again, with `--force-reinstall --no-deps --no-cache-dir`"

_CUPY_BUILDS = {"cupy": None, "cupy-cuda11x": 11, "cupy-cuda12x": 12, "cupy-cuda13x": 13}
_ELSEWHERE = "if Jupyter runs from another environment, install gpumagic there too"


def diagnose() -> Diagnosis:
    reading = read_once(open_monitor)
    checks = [
        *_guarded("driver", lambda: check_driver(reading)),
        *_guarded("bindings", lambda: [check_nvml_bindings(), check_cuda_bindings(reading.driver_version)]),
        *_guarded("array libraries", lambda: check_libraries(reading.driver_version)),
        *_guarded("parking", lambda: check_parking(reading)),
        *_guarded("spilling", lambda: check_spilling(reading)),
        *_guarded("settings", lambda: [check_settings()]),
        *_guarded("server extension", lambda: [check_server_extension()]),
        *_guarded("side panel", lambda: [check_panel()]),
        *_guarded("widget", lambda: [check_widget()]),
    ]
    return Diagnosis(sys.modules["gpumagic"].__version__, sys.executable, tuple(checks))


def _guarded(subject: str, checks: Callable[[], Iterable[Check]]) -> list[Check]:
    """Runs the checks, and turns an error into a fault. In a broken environment, one must not stop the others."""
    try:
        return list(checks())
    except Exception as error:
        finding = f"could not be checked ({type(error).__name__}: {error})"
        return [Check(subject, "fault", finding, "look for a broken package with `pip check`")]


def check_driver(reading: Reading) -> Iterator[Check]:
    if reading.problem and "+rocm" in (installed("torch") or ""):
        yield Check("driver", "fault", "no NVIDIA driver was found", "try `gpumagic demo --simulate`")
        return
    problem = reading.problem
    if problem:
        remedy = problem.remedy or "install the driver, or try `gpumagic demo --simulate`"
        yield Check("driver", "fault", problem.finding.replace("`", ""), remedy)
        return
    names = format_list(list(dict.fromkeys(card.gpu.name for card in reading.gpus)))
    yield Check("driver", "ok", f"{reading.driver_version or 'unknown version'}, with {len(reading.gpus)} × {names}")
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        yield Check("devices", "note", "CUDA_VISIBLE_DEVICES hides every GPU from CUDA", "unset it")
    yield _check_memory(reading.gpus)
    yield _check_processes(reading)
    yield _check_vitals(reading.gpus)


def _labels(gpus: Sequence[GpuReading]) -> str:
    return format_list([card.gpu.label for card in gpus])


def _check_memory(gpus: Sequence[GpuReading]) -> Check:
    silent = [card for card in gpus if card.memory is None]
    if silent:
        finding = f"not given for {_labels(silent)}, as happens with unified memory"
        return Check("GPU memory", "note", finding, "`%gpumem` still shows the libraries' own counters")
    return Check("GPU memory", "ok", "used and free can be read")


def _check_processes(reading: Reading) -> Check:
    subject = "process memory"
    fallback = "`%gpumem` falls back on the libraries' own counters"
    silent = [card for card in reading.gpus if card.sizes is None]
    if silent:
        return Check(subject, "note", f"the driver lists no processes for {_labels(silent)}", fallback)
    listed: list[tuple[int, int | None]] = []
    for card in reading.gpus:
        listed += (card.sizes or {}).items()
    if listed and not reading.processes:
        finding = "no process that the driver lists can be seen here, so the PIDs may be the host's"
        return Check(subject, "note", finding, "use driver 565.57 or later, or run the container with `--pid=host`")
    if any(size for pid, size in listed if pid in reading.processes):
        return Check(subject, "ok", "each process's share can be read")
    if not sees_host_pids() and is_older(reading.driver_version, _FIRST_GOOD_IN_CONTAINERS):
        return Check(subject, "note", "this driver may not give it in a container", "use driver 565.57 or later")
    if listed:
        return Check(subject, "note", "not given, as happens on Windows and under WSL2", fallback)
    return Check(subject, "note", "untested, since nothing is using a GPU", "run this again while something is")


def _check_vitals(gpus: Sequence[GpuReading]) -> Check:
    fields = {"utilisation": "utilization_percent", "temperature": "temperature_celsius", "power": "power_watts"}
    gaps = []
    for word, field in fields.items():
        silent = [card for card in gpus if getattr(card.vitals, field) is None]
        if silent:
            gaps.append(f"no {word} for {_labels(silent)}")
    if gaps:
        return Check("sensors", "note", "; ".join(gaps))
    return Check("sensors", "ok", ", ".join(fields))


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def is_older(version: str | None, than: tuple[int, ...]) -> bool:
    """Says whether a version is older than another. It is not if it is unknown, or not a number."""
    try:
        return Version(version or "").release < than
    except InvalidVersion:
        return False


def install_cupy(driver_version: str | None) -> str:
    major = 12 if is_older(driver_version, (FIRST_DRIVERS[13],)) else 13
    return f"run `pip install cupy-cuda{major}x`, which is what the cuda{major} extra brings"


def check_nvml_bindings() -> Check:
    subject = "NVML bindings"
    version = installed("nvidia-ml-py")
    rival = installed("pynvml")
    if rival:
        # The two can own the same files, so removing one damages the other.
        remedy = "run `pip uninstall pynvml`, then `pip install --force-reinstall nvidia-ml-py`"
        if is_older(rival, (12,)):
            return Check(subject, "fault", f"the package pynvml {rival} shadows nvidia-ml-py", remedy)
        if version:
            return Check(subject, "note", f"nvidia-ml-py {version}, beside the deprecated pynvml {rival}", remedy)
    if version is None or is_older(version, (12, 535, 108)):
        finding = f"nvidia-ml-py {version} is too old" if version else "nvidia-ml-py is not installed"
        return Check(subject, "fault", finding, "run `pip install --upgrade nvidia-ml-py`")
    return Check(subject, "ok", f"nvidia-ml-py {version}")


def _bundle_depends_on_bindings() -> bool:
    return any("cuda-bindings" in requirement for requirement in metadata.requires("cuda-python") or ())


def check_cuda_bindings(driver_version: str | None) -> Check:
    subject = "CUDA bindings"
    version = installed("cuda-bindings")
    bundle = installed("cuda-python")
    # Until 12.8, cuda-python held the bindings itself. Since then it only depends on cuda-bindings.
    if is_older(bundle, (12, 8)) and not _bundle_depends_on_bindings():
        if version:
            finding = f"cuda-bindings {version} has overwritten the files of cuda-python {bundle}"
            restore = f"pip install --force-reinstall --no-deps cuda-python=={bundle}"
            catch = ", which is too old for gpumagic" if is_older(bundle, (12, 6, 1)) else ""
            return Check(subject, "fault", finding, f"run `pip uninstall cuda-bindings`, then `{restore}`{catch}")
        verdict: Literal["fault", "note"] = "fault" if is_older(bundle, (12, 6, 1)) else "note"
        lack = "no variable can be named" if verdict == "fault" else "the kernel cannot park"
        remedy = "if your other packages allow it, run `pip install 'cuda-python>=12.8,<13'`"
        return Check(subject, verdict, f"cuda-python {bundle}, with which {lack}", remedy)
    if version is None and sys.platform not in ("linux", "win32"):
        return Check(subject, "note", "CUDA does not run on this system")
    user = _cuda_12_user(driver_version)
    install = "run `pip install 'cuda-bindings>=12.8,<13'`" if user else "run `pip install cuda-bindings`"
    if version is None:
        return Check(subject, "fault", "missing, so no variable can be named", install)
    if user and not is_older(version, (13,)):
        return Check(subject, "fault", f"cuda-bindings {version} is for CUDA 13, but {user} is for CUDA 12", install)
    if bundle and is_older(version, (13,)) and not is_older(bundle, (13,)):
        finding = f"cuda-bindings {version} is for CUDA 12, but cuda-python {bundle} is not"
        return Check(subject, "fault", finding, "run `pip install --upgrade cuda-python`")
    return Check(subject, "ok", f"cuda-bindings {version}")


def _cuda_12_user(driver_version: str | None) -> str:
    """Names something here that needs the bindings for CUDA 12. The name is empty if nothing does."""
    bundle = installed("cuda-python")
    if is_older(bundle, (13,)):
        return f"cuda-python {bundle}"
    if is_older(driver_version, (FIRST_DRIVERS[13],)):
        return f"driver {driver_version}"
    return "cupy-cuda12x" if installed("cupy-cuda12x") else ""


def check_libraries(driver_version: str | None) -> Iterator[Check]:
    # Looking for a module inside a package would import the package.
    modules = {module.partition(".")[0]: module for module in ADAPTERS}
    found = [package for package in modules if package in sys.modules or find_spec(package)]
    for package in found:
        if package == "cupy":
            yield _check_cupy(driver_version)
        else:
            yield _check_other(package, adapter_class(modules[package]).name)
    if not found:
        yield Check("array library", "note", "none is installed", install_cupy(driver_version))


def _check_cupy(driver_version: str | None) -> Check:
    versions = {name: installed(name) for name in _CUPY_BUILDS}
    builds = {name: version for name, version in versions.items() if version}
    replace = f"run `pip uninstall {' '.join(builds)}`, then {install_cupy(driver_version)}"
    if len(builds) > 1:
        return Check("CuPy", "fault", f"{' and '.join(builds)} overwrite each other's files", replace)
    for name, version in builds.items():
        first_driver = FIRST_DRIVERS.get(_CUPY_BUILDS[name] or 0, 0)
        if is_older(driver_version, (first_driver,)):
            return Check("CuPy", "fault", f"{name} needs driver {first_driver} or later", replace)
        if is_older(version, (13,)):
            return Check("CuPy", "fault", f"{name} {version} is too old", replace)
        return Check("CuPy", "ok", f"{name} {version}")
    return Check("CuPy", "ok", "installed")


def _check_other(package: str, subject: str) -> Check:
    version = installed(package) or "installed"
    if version.endswith("+cpu"):
        return Check(subject, "note", f"{version} cannot use a GPU", "install a CUDA build of it")
    if "+rocm" in version:
        return Check(subject, "fault", f"{version} is built for ROCm", "gpumagic supports only NVIDIA GPUs")
    if package == "tensorflow":
        return Check(subject, "note", f"{version}: its memory is counted, but its tensors cannot be named")
    return Check(subject, "ok", version)


def check_parking(reading: Reading) -> Iterator[Check]:
    """Says whether this machine can park a kernel. What the kernel holds can still rule it out."""
    if not reading.gpus:
        return
    if not has_checkpoints():
        obstacle = "the driver can only do it on Linux, and not under WSL2"
    elif is_older(reading.driver_version, (_FIRST_TO_PARK,)):
        obstacle = f"it needs driver {_FIRST_TO_PARK} or later"
    elif is_older(installed("cuda-bindings") or "0", (12, 8)):
        obstacle = "it needs cuda-bindings 12.8 or later"
    elif any(card.memory is None or card.sizes is None for card in reading.gpus):
        obstacle = "resuming could not check for room without the driver's memory figures"
    else:
        yield Check("parking", "ok", "possible on this machine")
        return
    yield Check("parking", "note", f"not possible, since {obstacle}", "`%gpupark --offload` still moves the arrays")


def _largest_reserve() -> int:
    return int(available_bytes() * LARGEST_SHARE)


def check_spilling(reading: Reading) -> Iterator[Check]:
    """Says which of the installed libraries can spill to host RAM on this machine."""
    if not reading.gpus:
        return
    most = _largest_reserve()
    torch = installed("torch")
    if most < LEAST_RESERVE:
        free = format_size(available_bytes())
        yield Check("spilling", "note", f"not possible, since only {free} of host RAM is free")
    elif torch and sys.platform != "linux":
        yield Check("spilling", "note", "possible for CuPy, but for PyTorch only on Linux")
    elif torch and is_older(torch, FIRST_TORCH_TO_SPILL):
        yield Check(
            "spilling", "note", f"possible for CuPy, but not for PyTorch {torch}", "install PyTorch 2.11 or later"
        )
    else:
        yield Check("spilling", "ok", f"possible, with a reserve of up to {format_size(most)} of host RAM")


def check_settings() -> Check:
    """Checks the settings that a kernel with the default profile would load."""
    from IPython.core.application import ENV_CONFIG_DIRS, SYSTEM_CONFIG_DIRS
    from IPython.paths import get_ipython_dir

    application = Application(raise_config_file_errors=True)
    folders = [str(Path(get_ipython_dir(), "profile_default")), *ENV_CONFIG_DIRS, *SYSTEM_CONFIG_DIRS]
    for name in ("ipython_config", "ipython_kernel_config"):
        try:
            application.load_config_file(name, folders)
        except Exception as error:
            finding = f"{name} cannot be loaded ({type(error).__name__}: {error})"
            return Check("settings", "fault", finding, "correct that file, since IPython ignores all of it")
    for name in application.config:
        if name != SECTION and name.lower() in ("gpumagic", "gpumagics"):
            return Check("settings", "fault", f"c.{name} has no effect", f"write c.{SECTION}")
    section = application.config[SECTION]
    problems = problems_in(section)
    if problems:
        files = {file_that_sets(name, application.loaded_config_files) for name in problems}
        return Check("settings", "fault", "; ".join(problems.values()), f"correct {format_list(sorted(files))}")
    spill = section.get("spill") or "off"
    most = _largest_reserve()
    if not means_off(spill) and (checked_reserve(spill) or 0) > most:
        finding = f"spill = {spill!r} is more than the {format_size(most)} that a reserve can have here"
        return Check(
            "settings", "fault", finding, f"correct {file_that_sets('spill', application.loaded_config_files)}"
        )
    listed = ", ".join(f"{name} = {value!r}" for name, value in section.items())
    acts_unasked = any(not means_off(section.get(name) or "off") for name in ("idle_park", "idle_reclaim", "spill"))
    if acts_unasked and not _loads_gpumagic(application.config):
        remedy = 'to load it in every kernel, add `c.InteractiveShellApp.extra_extensions.append("gpumagic")`'
        return Check("settings", "note", f"{listed}, but only after %load_ext gpumagic", remedy)
    return Check("settings", "ok", listed or "the defaults")


def _loads_gpumagic(config: Config) -> bool:
    for application in ("InteractiveShellApp", "IPKernelApp"):
        for name in ("extensions", "extra_extensions", "exec_lines"):
            value = config[application].get(name, [])
            entries = value.get_value([]) if isinstance(value, LazyConfigValue) else value
            if "gpumagic" in str(entries):
                return True
    return False


def check_server_extension() -> Check:
    subject = "server extension"
    version = installed("jupyter_server")
    if not find_spec("jupyter_server"):
        return Check(subject, "note", "no Jupyter server in this environment", _ELSEWHERE)
    if is_older(version, (2,)):
        return Check(subject, "fault", f"jupyter_server {version} is too old", "run `pip install 'jupyter_server>=2'`")
    server_config = _config("", "jupyter_server_config").get("ServerApp", {})
    if server_config.get("jpserver_extensions", {}).get("gpumagic"):
        return Check(subject, "ok", "enabled")
    remedy = "run `jupyter server extension enable gpumagic`, then restart Jupyter"
    return Check(subject, "fault", "not enabled", remedy)


def check_panel() -> Check:
    subject = "side panel"
    version = installed("jupyterlab")
    if not find_spec("jupyterlab"):
        return Check(subject, "note", "no JupyterLab in this environment", INSTALL_LAB)
    if is_older(version, (4,)):
        return Check(subject, "fault", f"not made for JupyterLab {version}", INSTALL_LAB)
    from jupyter_core.paths import jupyter_path

    if not any(Path(folder, "gpumagic/package.json").exists() for folder in jupyter_path("labextensions")):
        return Check(subject, "fault", "not built", f"install Node.js 20 or later, then {REINSTALL}")
    disabled = _config("labconfig", "page_config").get("disabledExtensions", {})
    # JupyterLab still reads the list that its second version wrote.
    is_disabled = disabled.get("gpumagic") if isinstance(disabled, dict) else "gpumagic" in disabled
    if is_disabled:
        return Check(subject, "fault", "disabled", "run `jupyter labextension enable gpumagic`")
    return Check(subject, "ok", f"installed for JupyterLab {version}")


def check_widget() -> Check:
    version = installed("ipywidgets")
    if version is None or is_older(version, (7, 7)):
        finding = f"ipywidgets {version} is too old" if version else "ipywidgets is not installed"
        return Check("widget", "fault", finding, "run `pip install 'ipywidgets>=7.7'`")
    return Check("widget", "ok", f"ipywidgets {version}")


def _config(subfolder: str, section: str) -> Any:
    """Reads a section of Jupyter's JSON configuration, merged as Jupyter merges it."""
    from jupyter_core.paths import jupyter_config_path
    from jupyter_server.services.config.manager import ConfigManager

    manager: Any = ConfigManager(read_config_path=[str(Path(folder, subfolder)) for folder in jupyter_config_path()])
    return manager.get(section)
