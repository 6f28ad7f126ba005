"""Reads the libraries' out-of-memory messages."""

import re

from gpumagic._core.units import parse_size
from gpumagic._libraries.protocol import FailedAllocation

_ASKED = re.compile(r"allocat(?:e|ing) ([\d,]{1,26}(?:\.\d{1,6})? ?(?:bytes|[KMGTPE]iB|B))")
_DEVICE = re.compile(r"(?:GPU|on device) (\d{1,3})\b")
_arguments_of = vars(BaseException)["args"].__get__


def message_of(error: BaseException) -> str:
    return " ".join(argument[:2000] for argument in _arguments_of(error) if type(argument) is str)


def failed_allocation_in(library: str, message: str) -> FailedAllocation:
    asked = _ASKED.search(message)
    device = _DEVICE.search(message)
    size = parse_size(asked[1].replace(",", "")) if asked else None
    ordinal = int(device[1]) if device else None
    return FailedAllocation(library, size, ordinal)
