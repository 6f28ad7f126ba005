"""The views of who holds each GPU, and of what the doctor found."""

import pytest

from gpumagic._records.devices import GpuStats
from gpumagic._records.status import Check, Diagnosis, KernelStatus, Status
from tests.support.records import MIB, process, shown, status


def test_the_table_names_notebooks_flags_strays_and_shows_what_is_parked():
    kernels = (KernelStatus("k1", ("a.ipynb",), "idle", 300, True), KernelStatus("k2", (), "busy", None, True))
    processes = [
        process(1, 300, kernel_id="k1", command="python -f kernel-k1.json"),
        process(2, 60, command="/usr/bin/python x.py", stopped=True, orphaned=True, end_command="kill -9 2"),
        process(3, 40, user="ann"),
        process(4, 0, kernel_id="k2", parked_bytes=8 * MIB),
    ]
    assert status(*processes, kernels=kernels, vitals=GpuStats(0, 41, 75.6)).to_text().splitlines() == [
        "GPU 0 T4 · 400 MiB of 1000 MiB used · 0% utilised · 41 °C · 76 W",
        "  300 MiB  a.ipynb    PID 1, idle for 5 minutes",
        "   60 MiB  python     PID 2, STOPPED, ORPHANED, python x.py; end it with kill -9 2",
        "   40 MiB  python     PID 3, user ann",
        "   parked  kernel k2  PID 4, 8 MiB to take back, busy",
    ]


def test_what_cannot_be_seen_is_unknown_and_not_zero():
    assert shown(status(process(1, None, name=None), memory=None)) == [
        "GPU 0 T4 · memory unknown",
        "unknown unknown PID 1",
        "Unknown processes cannot be seen from here. In a container, their PIDs are the host's: look there.",
    ]


def test_an_empty_gpu_is_told_from_an_unlisted_a_lost_and_a_missing_one():
    assert shown(status()) == ["GPU 0 T4 · 400 MiB of 1000 MiB used · no compute processes"]
    unlisted = shown(status(processes=None))
    assert unlisted == ["GPU 0 T4 · 400 MiB of 1000 MiB used", "The driver does not list this GPU's processes."]
    assert shown(status(processes=None, error="the GPU is lost"))[1:] == ["Figures are missing: the GPU is lost."]
    assert shown(Status("node", 0, None, "no driver", (), ())) == ["No GPU figures: no driver."]


def test_a_long_path_keeps_its_end_and_a_long_command_its_start():
    kernels = (KernelStatus("k1", ("d" * 70 + "/a.ipynb",), "busy", None, True),)
    lines = shown(status(process(1, 8, kernel_id="k1", command="run " + "x" * 70), kernels=kernels))
    assert lines[1] == f"8 MiB …{'d' * 51}/a.ipynb PID 1, busy, run {'x' * 55}…"


@pytest.mark.parametrize(("count", "summary"), [(0, "No faults."), (1, "1 fault."), (2, "2 faults.")])
def test_the_doctor_counts_faults_but_not_notes(count, summary):
    checks = (Check("Dask", "note", "absent"), *[Check("driver", "fault", "too old", "run `update`")] * count)
    lines = shown(Diagnosis("1.0", "/env/python", checks))
    faults = ["FAULT driver too old; run update"] * count
    assert lines == ["gpumagic 1.0 · /env/python", "note Dask absent", *faults, summary]
