"""The installed packages: the driver's bindings and the array libraries, and how to install what is missing.

Versions come from metadata, so that nothing is imported. Advice names packages and not extras, since gpumagic itself is
installed from source or a wheel.
"""

import re
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from typing import Literal

from gpumagic._records.diagnosis import Check

# The first driver that runs each major version of CUDA.
FIRST_DRIVERS = {12: 525, 13: 580}

INSTALL_LAB = "run `pip install 'jupyterlab>=4' numpy`, which is what the lab extra brings"
REINSTALL = "run the pip command that installed gpumagic again, with `--force-reinstall --no-deps --no-cache-dir`"

_CUPY_BUILDS = {"cupy": None, "cupy-cuda11x": 11, "cupy-cuda12x": 12, "cupy-cuda13x": 13}
_OTHERS = {"torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow", "numba": "Numba", "rmm": "RMM"}


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def is_older(version: str | None, than: tuple[int, ...]) -> bool:
    """False for a version that is unknown, or not a number."""
    release = re.match(r"\d+(\.\d+)*", version or "")
    return release is not None and tuple(map(int, release[0].split("."))) < than


def install_cupy(driver_version: str | None) -> str:
    major = 12 if is_older(driver_version, (FIRST_DRIVERS[13],)) else 13
    return f"run `pip install cupy-cuda{major}x`, which is what the cuda{major} extra brings"


def check_nvml_bindings() -> Check:
    subject, version = "NVML bindings", installed("nvidia-ml-py")
    if rival := installed("pynvml"):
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


def check_cuda_bindings(driver_version: str | None) -> Check:
    subject, version, bundle = "CUDA bindings", installed("cuda-bindings"), installed("cuda-python")
    # Until 12.8, cuda-python held the bindings itself. Since then it only depends on cuda-bindings.
    if is_older(bundle, (12, 8)) and not any("cuda-bindings" in one for one in metadata.requires("cuda-python") or ()):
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
    """Something here that needs the bindings for CUDA 12, or nothing."""
    if is_older(bundle := installed("cuda-python"), (13,)):
        return f"cuda-python {bundle}"
    if is_older(driver_version, (FIRST_DRIVERS[13],)):
        return f"driver {driver_version}"
    return "cupy-cuda12x" if installed("cupy-cuda12x") else ""


def check_libraries(driver_version: str | None) -> Iterator[Check]:
    found = [module for module in ("cupy", *_OTHERS) if module in sys.modules or find_spec(module)]
    for module in found:
        yield _check_cupy(driver_version) if module == "cupy" else _check_other(module)
    if not found:
        yield Check("array library", "note", "none is installed", install_cupy(driver_version))


def _check_cupy(driver_version: str | None) -> Check:
    builds = {name: version for name in _CUPY_BUILDS if (version := installed(name))}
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


def _check_other(module: str) -> Check:
    subject, version = _OTHERS[module], installed(module) or "installed"
    if version.endswith("+cpu"):
        return Check(subject, "note", f"{version} cannot use a GPU", "install a CUDA build of it")
    if module == "tensorflow":
        return Check(subject, "note", f"{version}: its memory is counted, but its tensors cannot be named")
    return Check(subject, "ok", version)
