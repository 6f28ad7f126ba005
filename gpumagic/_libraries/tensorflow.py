"""TensorFlow: only its figures, since it shows neither its tensors' addresses nor the size of its pool."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

from gpumagic._libraries.protocol import Library, PollingThreads
from gpumagic._libraries.readings import Findings, Pool, Remainder
from gpumagic._libraries.watching import CounterPeakWatch, Counters, Detail, Locator, Watch
from gpumagic._records.kinds import Kind
from gpumagic._wording import report_notes, row_details

_TENSORS = Remainder("hidden", Kind.LIBRARY, "TensorFlow tensors", row_details.TENSORS_UNKNOWN)
_NOTE = report_notes.TENSORFLOW_POOL


class Adapter(Library):
    """The `Library` for TensorFlow."""

    name = "TensorFlow"
    array_types = ()
    packages = ("tensorflow",)
    pool_packages = packages
    threads = PollingThreads()  # it is built on the same runtime as JAX

    def __init__(self, tensorflow: Any) -> None:
        self._config = tensorflow.config
        self._context = sys.modules["tensorflow.python.eager.context"]

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        return Findings([], [])

    def describe(self, array: Any) -> str:
        return "tensorflow tensor"

    def is_running(self) -> bool:
        """Says whether TensorFlow has started. Any question about devices would start it, and take the whole GPU."""
        context = self._context.context_safe()
        return bool(context and context._initialized)

    def has_used_gpu(self) -> bool:
        return self.is_running() and bool(self._config.get_visible_devices("GPU"))

    def _figures(self, ordinal: int) -> list[Any]:
        """Lists the memory figures of each logical device that TensorFlow has made of this GPU."""
        devices = self._config.get_visible_devices("GPU") if self.is_running() else ()
        owners = []
        for device in devices:
            parts = len(self._config.get_logical_device_configuration(device) or [device])
            device_ordinal = int(device.name.rpartition(":")[2])
            owners += [device_ordinal] * parts
        read = self._config.experimental.get_memory_info
        return [read(f"GPU:{index}") for index, owner in enumerate(owners) if owner == ordinal]

    def pools(self, ordinal: int) -> Sequence[Pool]:
        figures = self._figures(ordinal)
        if not figures:
            return ()
        live = sum(usage["current"] for usage in figures)
        return [Pool(self.name, self.name, ordinal, live, live, remainder=_TENSORS, note=_NOTE)]

    def _counters(self, ordinal: int) -> Counters:
        figures = self._figures(ordinal)
        if not figures:
            return Counters()
        peak = figures[0]["peak"] if len(figures) == 1 else None
        live = sum(usage["current"] for usage in figures)
        return Counters(live, peak, allocations=None)

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch:
        return CounterPeakWatch(self._counters, ordinals, can_reset=True)
