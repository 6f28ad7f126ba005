"""A single reading of the GPUs, for a command that must end even if the driver hangs."""

import time

from gpumagic._device.protocols import NO_ANSWER
from gpumagic._setup.sensors import open_sensors
from gpumagic._status.background import in_background
from gpumagic._status.reading import Reader, Reading

# Without persistence mode, waking eight cards takes several seconds.
_TIMEOUT_SECONDS = 15


def read_once() -> Reading:
    started = time.monotonic()
    try:
        return in_background(_read).result(_TIMEOUT_SECONDS)
    except TimeoutError:
        return Reading(started, NO_ANSWER)
    except Exception as error:
        return Reading.failed(error)


def _read() -> Reading:
    return Reader(open_sensors()).read()
