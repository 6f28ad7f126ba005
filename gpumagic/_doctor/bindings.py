"""The packages through which gpumagic reaches the driver."""

import sys
from importlib import metadata
from typing import Literal

from gpumagic._doctor.advice import FIRST_DRIVERS
from gpumagic._doctor.versions import installed, is_older
from gpumagic._records.diagnosis import Check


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
