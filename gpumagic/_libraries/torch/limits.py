"""PyTorch's limit and the GPU's headroom, while PyTorch has a reserve in host RAM.

PyTorch counts the reserve against its limit. So the limit is raised by that much, and the user goes on setting and
reading their own. A limit cannot exceed the GPU's size, and therefore cannot leave room on a full GPU. Instead, some
memory is held until the GPU is nearly full, and PyTorch is then kept from growing into it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gpumagic._core.patching import replaced
from gpumagic._device.driver import hold_memory
from gpumagic._device.protocols import Driver
from gpumagic._libraries.spilling import HEADROOM

_HIGHEST = 1 - 1e-9  # 1 would mean no limit


class Limit:
    """The limit on one device."""

    def __init__(self, torch: Any, driver: Driver, ordinal: int, set_fraction: Callable[[float, int], None]) -> None:
        self._torch = torch
        self._driver = driver
        self._ordinal = ordinal
        self._set_fraction = set_fraction
        self.total_bytes: int = torch.cuda.get_device_properties(ordinal).total_memory
        self.users_fraction = 1.0
        self.host_bytes = 0
        self._cap_bytes: int | None = None  # what leaves the headroom free, while that is not held
        self._release_headroom: Callable[[], None] | None = None

    @property
    def users_bytes(self) -> int | None:
        return int(self.users_fraction * self.total_bytes) if self.users_fraction < 1 else None

    @property
    def headroom_bytes(self) -> int:
        return HEADROOM if self._release_headroom else 0

    @property
    def is_capped(self) -> bool:
        return self._cap_bytes is not None

    def apply(self) -> None:
        sizes = [size for size in (self.users_bytes, self._cap_bytes) if size is not None]
        fraction = self.users_fraction
        if sizes and (self.host_bytes or self.is_capped):
            fraction = min(_HIGHEST, (min(sizes) + self.host_bytes) / self.total_bytes)
        self._set(fraction)

    def _set(self, fraction: float) -> None:
        with self._torch.cuda.device(self._ordinal):
            self._set_fraction(fraction, self._ordinal)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._set(1.0)
        try:
            yield
        finally:
            self.apply()

    def room_bytes(self, reserved_bytes: int) -> int:
        """Gives the most that PyTorch can have of the GPU, of which it has `reserved_bytes` now."""
        spare = self._driver.free_bytes(self._ordinal) + self.headroom_bytes - HEADROOM
        most = reserved_bytes + max(0, spare)
        return min(most, self.users_bytes or most)

    def keep_room(self, reserved_bytes: int) -> None:
        spare = self._driver.free_bytes(self._ordinal) + self.headroom_bytes - HEADROOM
        if self.users_bytes is not None and self.users_bytes <= reserved_bytes + spare:
            self.stop_keeping_room()
            return
        # The two thresholds differ, so that it does not change back and forth.
        least_spare = HEADROOM // 2 if self._release_headroom else HEADROOM * 3 // 4
        if spare >= least_spare and not self._release_headroom:
            with self._driver.use_device(self._ordinal):
                self._release_headroom = hold_memory(self._ordinal, HEADROOM)
        is_held = spare >= least_spare and bool(self._release_headroom)
        self._cap_bytes = None if is_held else reserved_bytes + max(0, spare)
        self.apply()
        if not is_held:
            self._drop_headroom()

    def stop_keeping_room(self) -> None:
        self._drop_headroom()
        self._cap_bytes = None
        self.apply()

    def _drop_headroom(self) -> None:
        release, self._release_headroom = self._release_headroom, None
        if release:
            release()


class Limits:
    """The limits on all devices. It takes the place of PyTorch's two functions for them."""

    def __init__(self, torch: Any, driver: Driver, changed: Callable[[], None]) -> None:
        self._torch = torch
        self._driver = driver
        self._changed = changed
        self._set = torch._C._cuda_setMemoryFraction
        self._get = torch._C._cuda_getMemoryFraction
        self.by_device: dict[int, Limit] = {}

    def on(self, ordinal: int) -> Limit:
        if ordinal not in self.by_device:
            limit = Limit(self._torch, self._driver, ordinal, self._set)
            limit.users_fraction = self._get(ordinal)
            self.by_device[ordinal] = limit
        return self.by_device[ordinal]

    @contextmanager
    def installed(self) -> Iterator[None]:
        core = self._torch._C
        with (
            replaced(core, "_cuda_setMemoryFraction", self._set_for_user),
            replaced(core, "_cuda_getMemoryFraction", self._get_for_user),
        ):
            yield

    def _set_for_user(self, fraction: float, ordinal: int) -> None:
        # PyTorch checks the arguments.
        self._set(fraction, ordinal)
        if ordinal in self.by_device:
            self.by_device[ordinal].users_fraction = fraction
            self.by_device[ordinal].apply()
            self._changed()

    def _get_for_user(self, ordinal: int) -> float:
        limit = self.by_device.get(ordinal)
        return limit.users_fraction if limit else float(self._get(ordinal))
