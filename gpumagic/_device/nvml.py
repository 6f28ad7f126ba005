"""The gateway to NVML. Any one call can fail, hang or answer nonsense, and then costs only its own figure."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from gpumagic._device.protocols import NO_ANSWER, Problem, Unavailable
from gpumagic._device.timeouts import TimeoutThread
from gpumagic._records.devices import DeviceMemory, Gpu, GpuStats

_NONSENSE = Problem("the NVIDIA driver gave an impossible figure", "see what `nvidia-smi` says")
_NO_DRIVER = Problem("no NVIDIA driver was found (a container needs `--gpus all`)")
_NOT_NVIDIA = Problem(
    "this machine has an AMD GPU, and only NVIDIA GPUs are supported", "try `gpumagic demo --simulate`"
)
_AMD_DEVICE = Path("/dev/kfd")
# By NVML's error code. A figure that the platform does not have is no fault.
_REASONS = {
    3: None,
    4: Problem("this user may not read the NVIDIA devices", "check `ls -l /dev/nvidia*`"),
    9: Problem("the NVIDIA driver is not loaded", "see what `nvidia-smi` says"),
    12: _NO_DRIVER,
    15: Problem(
        "the driver has lost this GPU, which needs a reset or a reboot", "save what you need from host memory first"
    ),
    18: Problem("the NVIDIA driver was updated", "reboot to load it"),
}
_TIMEOUT_SECONDS = 2.0
# Without persistence mode, waking eight cards takes several seconds.
_WAKING_SECONDS = 10.0
_MOST_DEVICES = 256
_MOST_BYTES = 2**46
_MOST_CELSIUS = 200
_MOST_MILLIWATTS = 10**8


class _Answer(NamedTuple):
    value: Any = None
    last_error: Problem | None = None


def _call(pynvml: Any, name: str, *arguments: object) -> _Answer:
    try:
        return _Answer(getattr(pynvml, name)(*arguments))
    except pynvml.NVMLError as error:
        unlisted = Problem(f"NVML answered '{error}'", "see what `nvidia-smi` says")
        return _Answer(None, _REASONS.get(error.value, unlisted))
    except (ValueError, IndexError, MemoryError):
        # The bindings decode text and size their buffers by what the driver says.
        return _Answer(None, _NONSENSE)


def _at_most(most: int, figure: int | None) -> int | None:
    return figure if figure is not None and 0 <= figure <= most else None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None or milliwatts > _MOST_MILLIWATTS else milliwatts / 1000


class Nvml:
    """`GpuMonitor` for real cards. NVML starts at the first call. With a `timeout_thread`, no call waits for long."""

    lists_local_pids = False

    def __init__(self, timeout_thread: TimeoutThread | None = None) -> None:
        self._timeout_thread = timeout_thread
        self._pynvml: Any = None
        self._gpus: Sequence[Gpu] = ()
        self._handles: dict[str, Any] = {}
        self._cards: dict[str, Any] = {}
        self._totals: dict[str, int] = {}
        self._errors: dict[tuple[str, str], Problem | None] = {}  # by UUID and figure

    def _ask(self, name: str, *arguments: object, timeout: float | None = None) -> _Answer:
        if not self._pynvml:
            self._pynvml = import_module("pynvml")
        call: Callable[[], _Answer] = partial(_call, self._pynvml, name, *arguments)
        try:
            if self._timeout_thread:
                return self._timeout_thread.call(call, timeout or _TIMEOUT_SECONDS)
            return call()
        except TimeoutError:
            return _Answer(None, NO_ANSWER)

    def _ask_at_start(self, name: str, *arguments: object, is_vital: bool = False) -> Any:
        value, last_error = self._ask(name, *arguments, timeout=_WAKING_SECONDS)
        if last_error is _NO_DRIVER and _AMD_DEVICE.exists():
            last_error = _NOT_NVIDIA
        # What is found at the start is kept, so a hang must not pass for a missing card.
        if last_error and (is_vital or last_error is NO_ANSWER):
            raise Unavailable(*last_error)
        return value

    def gpus(self) -> Sequence[Gpu]:
        if not self._gpus:
            try:
                self._ask_at_start("nvmlInit", is_vital=True)
            except (ImportError, AttributeError, OSError) as error:
                problem = f"{type(error).__name__}: {error}"
                raise Unavailable(f"NVML's bindings failed ({problem})", "`gpumagic doctor` checks them") from None
            count = self._ask_at_start("nvmlDeviceGetCount", is_vital=True) or 0
            if count > _MOST_DEVICES:
                raise Unavailable(*_NONSENSE)
            self._gpus = [gpu for index in range(count) for gpu in self._discover(index)]
        if not self._gpus:
            raise Unavailable("the NVIDIA driver lists no GPU", "see what `nvidia-smi` says")
        return self._gpus

    def _discover(self, index: int) -> Iterator[Gpu]:
        ask = self._ask_at_start
        card = ask("nvmlDeviceGetHandleByIndex", index)
        if not card:
            return
        handles: dict[int | None, Any] = {}
        mode = ask("nvmlDeviceGetMigMode", card)
        if mode and mode[0] == self._pynvml.NVML_DEVICE_MIG_ENABLE:
            slot_count = _at_most(_MOST_DEVICES, ask("nvmlDeviceGetMaxMigDeviceCount", card)) or 0
            for slot in range(slot_count):
                instance = ask("nvmlDeviceGetMigDeviceHandleByIndex", card, slot)
                if instance:
                    handles[slot] = instance
        if not handles:
            handles[None] = card
        for mig_index, handle in handles.items():
            uuid = ask("nvmlDeviceGetUUID", handle)
            if not uuid:
                continue
            self._handles[uuid] = handle
            self._cards[uuid] = card
            name = ask("nvmlDeviceGetName", handle) or "NVIDIA GPU"
            gpu = Gpu(index, uuid, name, mig_index)
            # For the total, which no process's figure can exceed.
            self.memory(gpu)
            yield gpu

    def memory(self, gpu: Gpu) -> DeviceMemory | None:
        handle = self._handles.get(gpu.uuid)
        if handle is None:
            return None
        # The first version counts the driver's own reserve as used, which nvidia-smi does not.
        memory, last_error = self._ask("nvmlDeviceGetMemoryInfo", handle, self._pynvml.nvmlMemory_v2)
        if memory is None:
            memory, last_error = self._ask("nvmlDeviceGetMemoryInfo", handle)
        if memory is not None and not max(memory.used, memory.free) <= memory.total <= _MOST_BYTES:
            memory = None
            last_error = _NONSENSE
        self._errors[gpu.uuid, "memory"] = last_error
        if memory is None or not memory.total:
            return None
        self._totals[gpu.uuid] = memory.total
        return DeviceMemory(memory.total, memory.used, memory.free)

    def processes(self, gpu: Gpu) -> Mapping[int, int | None] | None:
        handle = self._handles.get(gpu.uuid)
        if handle is None:
            return None
        listed, last_error = self._ask("nvmlDeviceGetComputeRunningProcesses", handle)
        most = self._totals.get(gpu.uuid, _MOST_BYTES)
        if any((process.usedGpuMemory or 0) > most for process in listed or ()):
            last_error = _NONSENSE
        self._errors[gpu.uuid, "processes"] = last_error
        if listed is None:
            return None
        # A context is never free, so zero is some drivers' way to say "unknown" in a container.
        return {process.pid: _at_most(most, process.usedGpuMemory) or None for process in listed}

    def last_error(self, gpu: Gpu) -> str:
        problem = self._errors.get((gpu.uuid, "processes")) or self._errors.get((gpu.uuid, "memory"))
        return str(problem) if problem else ""

    def vitals(self, gpu: Gpu) -> GpuStats:
        card = self._cards.get(gpu.uuid)
        if card is None:
            return GpuStats()
        rates = self._ask("nvmlDeviceGetUtilizationRates", self._handles[gpu.uuid]).value
        celsius = self._ask("nvmlDeviceGetTemperature", card, self._pynvml.NVML_TEMPERATURE_GPU).value
        return GpuStats(
            utilization_percent=None if rates is None else _at_most(100, rates.gpu),
            temperature_celsius=_at_most(_MOST_CELSIUS, celsius),
            power_watts=_watts(self._ask("nvmlDeviceGetPowerUsage", card).value),
            power_limit_watts=_watts(self._ask("nvmlDeviceGetEnforcedPowerLimit", card).value),
        )

    def driver_version(self) -> str | None:
        version: str | None = self._ask("nvmlSystemGetDriverVersion").value
        return version

    def close(self) -> None:
        if self._timeout_thread:
            self._timeout_thread.close()
