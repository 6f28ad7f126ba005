"""The driver, and which figures it gives here."""

import os
from collections.abc import Iterator, Sequence

from gpumagic._device.processes import sees_host_pids
from gpumagic._doctor.packages import is_older
from gpumagic._records.diagnosis import Check
from gpumagic._status.reading import GpuReading, Reading
from gpumagic._units import format_list

_FIRST_GOOD_IN_CONTAINERS = (565, 57)


def check_driver(reading: Reading) -> Iterator[Check]:
    if problem := reading.problem:
        remedy = problem.remedy or "install the driver, or try `gpumagic demo --simulate`"
        yield Check("driver", "fault", problem.finding.replace("`", ""), remedy)
        return
    names = format_list(list(dict.fromkeys(one.gpu.name for one in reading.gpus)))
    yield Check("driver", "ok", f"{reading.driver_version or 'unknown version'}, with {len(reading.gpus)} × {names}")
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        yield Check("devices", "note", "CUDA_VISIBLE_DEVICES hides every GPU from CUDA", "unset it")
    yield _check_memory(reading.gpus)
    yield _check_processes(reading)
    yield _check_vitals(reading.gpus)


def _labels(gpus: Sequence[GpuReading]) -> str:
    return format_list([one.gpu.label for one in gpus])


def _check_memory(gpus: Sequence[GpuReading]) -> Check:
    if silent := [one for one in gpus if one.memory is None]:
        finding = f"not given for {_labels(silent)}, as happens with unified memory"
        return Check("GPU memory", "note", finding, "`%gpumem` still shows the libraries' own counters")
    return Check("GPU memory", "ok", "used and free can be read")


def _check_processes(reading: Reading) -> Check:
    subject, fallback = "process memory", "`%gpumem` falls back on the libraries' own counters"
    if silent := [one for one in reading.gpus if one.sizes is None]:
        return Check(subject, "note", f"the driver lists no processes for {_labels(silent)}", fallback)
    listed = [entry for one in reading.gpus for entry in (one.sizes or {}).items()]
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
    gaps = [
        f"no {word} for {_labels(silent)}"
        for word, field in fields.items()
        if (silent := [one for one in gpus if getattr(one.vitals, field) is None])
    ]
    return Check("sensors", "note", "; ".join(gaps)) if gaps else Check("sensors", "ok", ", ".join(fields))
