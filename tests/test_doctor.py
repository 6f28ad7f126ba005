"""The doctor, in environments that are broken on purpose."""

import json
import re
import subprocess
import sys

import pynvml
import pytest

from gpumagic._doctor import check_driver, check_panel, check_parking
from gpumagic._records.devices import DeviceMemory, Gpu, GpuStats
from gpumagic._status import GpuReading, Reading
from tests.support.kernels import MIB
from tests.support.servers import gpumagic, jupyter_environment
from tests.support.standin import NOT_AVAILABLE


class Clinic:
    def __init__(self, folder, nvidia):
        self.folder, self._site = folder, folder / "site"
        self.environment = jupyter_environment(folder, {**nvidia.environment, "JUPYTER_PREFER_ENV_PATH": "0"})
        self.environment["PYTHONPATH"] = f"{self._site}:{self.environment['PYTHONPATH']}"

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def install(self, name, version, module=None):
        self.write(f"site/{name.replace('-', '_')}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
        if module:
            self.write(f"site/{module}/__init__.py", "raise RuntimeError('imported')")

    def rows(self):
        """Each check's verdict and words, by its subject."""
        result = gpumagic(self.environment, "doctor")
        cells = [re.split(r"  +", line.strip(), maxsplit=2) for line in result.stdout.splitlines()[1:-1]]
        assert result.returncode == any(verdict == "FAULT" for verdict, _, _ in cells), result.stderr
        assert all("; " in words for verdict, _, words in cells if verdict == "FAULT"), "a fault has no remedy"
        return {subject: f"{verdict}: {words}" for verdict, subject, words in cells}


@pytest.fixture
def clinic(tmp_path, nvidia):
    clinic = Clinic(tmp_path, nvidia)
    clinic.write("jupyter_data_dir/labextensions/gpumagic/package.json", "{}")
    return clinic


def test_a_sound_set_up_has_no_faults(clinic, nvidia):
    nvidia.set_gpus(2, mig_instances=2)
    rows = clinic.rows()
    assert not [row for row in rows.values() if row.startswith("FAULT")]
    assert rows["driver"] == "ok: 580.00, with 3 × Stand-in card, Stand-in 1g.10gb"
    assert rows["sensors"] == "note: no utilisation for GPU 1 MIG 0, GPU 1 MIG 1"
    assert rows["process memory"].startswith("note: untested")
    assert rows["server extension"] == "ok: enabled"


def test_a_driver_that_needs_a_reboot(clinic, nvidia):
    nvidia.fail("nvmlInitWithFlags", pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    assert clinic.rows()["driver"] == "FAULT: the NVIDIA driver was updated; reboot to load it"


def test_pynvml_shadowing_the_bindings(clinic):
    clinic.install("pynvml", "11.5.0", module="pynvml")
    rows = clinic.rows()
    assert rows["NVML bindings"].startswith("FAULT: the package pynvml 11.5.0 shadows nvidia-ml-py; run pip uninstall")
    assert rows["driver"].startswith("FAULT: NVML's bindings failed (RuntimeError: imported)")


@pytest.mark.parametrize(
    ("packages", "words"),
    [
        ({"cuda-python": "12.6.2"}, "has overwritten the files of cuda-python 12.6.2; run pip uninstall cuda-bindings"),
        ({"cuda-python": "12.9.0"}, "but cuda-python 12.9.0 is for CUDA 12; run pip install 'cuda-bindings>=12.8,<13'"),
        ({"cupy-cuda12x": "13.6.0"}, "but cupy-cuda12x is for CUDA 12"),
    ],
)
def test_cuda_bindings_that_clash(clinic, packages, words):
    for name, version in {"cuda-bindings": "13.0.1", **packages}.items():
        clinic.install(name, version)
    verdict = clinic.rows()["CUDA bindings"]
    assert (verdict.startswith("FAULT"), words in verdict) == (True, True), verdict


def test_libraries_are_checked_without_being_imported(clinic):
    clinic.install("cupy-cuda12x", "13.0.0", module="cupy")
    clinic.install("cupy-cuda13x", "14.0.0")
    clinic.install("torch", "2.9.0+cpu", module="torch")
    rows = clinic.rows()
    assert rows["CuPy"].startswith("FAULT: cupy-cuda12x and cupy-cuda13x overwrite each other's files")
    assert rows["PyTorch"].startswith("note: 2.9.0+cpu cannot use a GPU")


def test_extensions_that_were_switched_off(clinic):
    switch = {"ServerApp": {"jpserver_extensions": {"gpumagic": False}}}
    clinic.write("jupyter_config_dir/jupyter_server_config.d/gpumagic.json", json.dumps(switch))
    clinic.write("jupyter_config_dir/labconfig/page_config.json", '{"disabledExtensions": {"gpumagic": true}}')
    rows = clinic.rows()
    assert rows["side panel"] == "FAULT: disabled; run jupyter labextension enable gpumagic"
    remedy = re.search("run jupyter (.*), then", rows["server extension"])[1].split()
    subprocess.run([sys.executable, "-m", "jupyter", *remedy, "--user"], env=clinic.environment, check=True)
    assert clinic.rows()["server extension"] == "ok: enabled"


def test_a_panel_that_was_not_built(monkeypatch, tmp_path):
    monkeypatch.setattr("jupyter_core.paths.jupyter_path", lambda name: [str(tmp_path / name)])
    check = check_panel()
    assert (check.verdict, check.finding) == ("fault", "not built")
    assert re.search("Node.js .* then .*--force-reinstall", check.remedy)


def test_an_old_driver_in_a_container(monkeypatch):
    monkeypatch.setattr("gpumagic._doctor.sees_host_pids", lambda: False)
    gpu = GpuReading(Gpu(0, "GPU-0", "card"), DeviceMemory(2, 1, 1), GpuStats(), {}, {})
    (check,) = (check for check in check_driver(Reading(0, "", "550.54", [gpu])) if check.subject == "process memory")
    assert check.remedy == "use driver 565.57 or later"


@pytest.mark.parametrize(
    ("state", "finding"),
    [
        ({}, "each process's share can be read"),
        ({"pid_offset": 2**30}, "the PIDs may be the host's"),
        ({"process_bytes": NOT_AVAILABLE}, "not given, as happens on Windows"),
    ],
)
def test_the_magic_says_what_can_be_measured(start_kernel, nvidia, state, finding):
    kernel = start_kernel("standin")
    kernel.run(f"{kernel.import_cp}; a = cp.empty({MIB}, 'u1')")
    for name, value in state.items():
        nvidia.write(name, value)
    outcome = kernel.run("%gpumem doctor")
    assert finding in outcome.text
    assert "<table" in outcome.html[0]


@pytest.mark.parametrize("kind", ["standin", pytest.param("real", marks=pytest.mark.gpu)])
def test_it_never_initialises_cuda(start_kernel, kind):
    kernel = start_kernel(kind)
    assert re.search(r"ok +driver .*ok +CuPy", kernel.run("%gpumem doctor").text, re.DOTALL)
    assert kernel.value("sorted({'cupy', 'torch', 'jax'} & __import__('sys').modules.keys())") == []
    kernel.run("from cuda.bindings import driver")
    assert kernel.value("driver.cuDeviceGetCount()[0].name") == "CUDA_ERROR_NOT_INITIALIZED"


def test_the_settings_are_checked(clinic):
    file = "ipythondir/profile_default/ipython_config.py"
    assert clinic.rows()["settings"] == "ok: the defaults"
    clinic.write(file, "c.GpuMagics.idle_park = '60'\nc.GpuMagics.idle_reclam = 5")
    finding = clinic.rows()["settings"]
    assert finding.startswith("FAULT: GpuMagics.idle_park: '60' could mean 60s, 60m or 60h")
    assert finding.endswith(f"(did you mean idle_reclaim?); correct {clinic.folder / file}")


def test_it_notes_that_nothing_loads_the_extension_for_idle_parking(clinic):
    file = "ipythondir/profile_default/ipython_config.py"
    clinic.write(file, "c.GpuMagics.idle_park = '1h'")
    assert clinic.rows()["settings"].startswith("note: idle_park = '1h', but only after %load_ext")
    clinic.write(file, "c.GpuMagics.idle_park = '1h'\nc.InteractiveShellApp.extra_extensions.append('gpumagic')")
    assert clinic.rows()["settings"] == "ok: idle_park = '1h'"


@pytest.mark.parametrize(("version", "verdict"), [("580.00", "ok"), ("565.57", "note")])
def test_it_says_whether_this_machine_can_park(version, verdict):
    card = GpuReading(Gpu(0, "GPU-0", "T4"), DeviceMemory(MIB, 0, MIB), GpuStats(None, None, None, None), {}, {})
    (check,) = check_parking(Reading(0, None, version, [card]))
    assert check.verdict == verdict
    assert ("needs driver 570" in check.finding) == (verdict == "note")


@pytest.mark.parametrize(
    ("line", "words"),
    [("c.GpuMagics.idle_park = 30m", "line 1)); correct"), ("c.GPUMagics.top = 1", "write c.GpuMagics")],
)
def test_a_slip_in_the_configuration_is_named(clinic, line, words):
    clinic.write("ipythondir/profile_default/ipython_config.py", line)
    assert words in clinic.rows()["settings"]
