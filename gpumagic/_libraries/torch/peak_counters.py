"""PyTorch has one set of peak counters for each device, and they are the user's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, wraps
from typing import Any

from gpumagic._core.patching import around_calls, replaced

_READERS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
PEAK_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")


def _raise_peaks(counters: dict[str, Any], earlier: dict[str, Any]) -> None:
    if "peak" in counters:
        counters["peak"] = max(counters["peak"], earlier["peak"])
        return
    for name, part in counters.items():
        if type(part) is dict and name in earlier:
            _raise_peaks(part, earlier[name])


class PeakCounters:
    """Restarts the counters for a measurement, while the user goes on reading what they would have read.

    A counter cannot be set. So the earlier peaks are merged into every reading, until the user resets them too.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._earlier: dict[object, dict[str, Any]] = {}  # by device
        self._patches = ExitStack()
        self._read_plainly: Callable[[int], Any] | None = None

    def read(self, ordinal: int) -> Any:
        """Reads a device's counters, with the peaks since the last restart."""
        read = self._read_plainly or self._torch.cuda.memory_stats_as_nested_dict
        return read(ordinal)

    def restart(self, ordinal: int) -> None:
        core = self._torch._C
        if not (hasattr(core, _READERS[0]) and hasattr(core, PEAK_RESETS[0])):
            return
        earlier = core._cuda_memoryStats(ordinal)
        core._cuda_resetPeakMemoryStats(ordinal)
        if not self._earlier:
            self._read_plainly = core._cuda_memoryStats
            for name in filter(partial(hasattr, core), _READERS):
                self._patches.enter_context(replaced(core, name, self._corrected(getattr(core, name))))
            for name in filter(partial(hasattr, core), PEAK_RESETS):
                self._patches.enter_context(around_calls(core, name, self._forget))
        self._earlier[ordinal] = earlier

    def _corrected(self, read: Callable[[int], Any]) -> Callable[[int], Any]:
        @wraps(read)
        def corrected(ordinal: int) -> Any:
            counters = read(ordinal)
            _raise_peaks(counters, self._earlier.get(ordinal, {}))
            return counters

        return corrected

    def _forget(self, ordinal: object = None) -> AbstractContextManager[None]:
        forgotten = self._earlier.pop(ordinal, None)
        if forgotten and not self._earlier:
            self._patches.close()
            self._read_plainly = None
        return nullcontext()
