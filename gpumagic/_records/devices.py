"""GPUs and the host, as the driver and the operating system describe them."""

from dataclasses import dataclass

from gpumagic._records.messages import NOTHING, Message


@dataclass(frozen=True)
class Gpu:
    """A card, or one MIG instance of it."""

    index: int | None  # as nvidia-smi numbers it; None where NVML does not know the card
    uuid: str
    name: str
    mig_index: int | None = None
    cuda_index: int | None = None  # the N of cuda:N in this process
    simulated: bool = False

    @property
    def label(self) -> str:
        if self.index is None:
            return f"cuda:{self.cuda_index}"
        label = f"GPU {self.index}"
        if self.mig_index is not None:
            label += f" MIG {self.mig_index}"
        if self.cuda_index not in (None, self.index):
            label += f" (cuda:{self.cuda_index})"
        return f"simulated {label}" if self.simulated else label


@dataclass(frozen=True)
class DeviceMemory:
    """The columns of nvidia-smi's memory query. The driver's own reserve is neither used nor free."""

    total_bytes: int
    used_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class GpuStats:
    utilization_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None


@dataclass(frozen=True)
class OtherProcess:
    pid: int
    name: str | None
    size_bytes: int | None
    notebook: str | None = None  # the file name, for a Jupyter kernel of this user's
    is_child: bool = False  # it descends from this process


@dataclass(frozen=True)
class Child:
    """A descendant of this process, on one GPU. Its sizes are the driver's, so they include its CUDA context."""

    pid: int
    gpu: Gpu
    command: str
    size_bytes: int | None  # 0 once it has left the GPU
    peak_bytes: int | None = None  # sampled, in a report
    owner: str = ""  # the variable that has its `Popen` or `Process`
    advice: Message = NOTHING  # how to end it
    is_worker: bool = False  # a fork of this process, or one of multiprocessing's or joblib's


@dataclass(frozen=True)
class Host:
    """This process's host RAM. The pinned pools are a part of the resident size."""

    resident_bytes: int
    pinned_bytes: int | None


@dataclass(frozen=True)
class Level:
    gpu: Gpu
    memory: DeviceMemory | None
    process_bytes: int | None
    live_bytes: int
    cache_bytes: int
    children_bytes: int = 0


@dataclass(frozen=True)
class Levels:
    gpus: tuple[Level, ...]
    no_gpu_reason: str = ""
