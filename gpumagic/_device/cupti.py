"""Sees this process's calls of cuMemAlloc and cuMemFree, through CUPTI's callbacks."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from gpumagic._device.protocols import Unavailable

_DRIVER_DOMAIN = 1
_ON_EXIT = 1
_TAKEN = 39
_ALLOCATE = b"cuMemAlloc_v2"
_MANAGED = b"cuMemAllocManaged"
_PITCHED = b"cuMemAllocPitch_v2"
_FREE = b"cuMemFree_v2"
_MOST_CALLBACK_IDS = 600
_Word = ctypes.c_uint64


class _Call(ctypes.Structure):
    """The start of CUpti_CallbackData."""

    _fields_ = (
        ("site", ctypes.c_int),
        ("function", ctypes.c_char_p),
        ("arguments", ctypes.POINTER(_Word)),
        ("status", ctypes.POINTER(ctypes.c_int)),
    )


_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(_Call))


@cache
def _library() -> Any:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
    except (ImportError, OSError, RuntimeError, ValueError):
        raise Unavailable(
            "CUPTI was not found; `pip install -U cuda-pathfinder nvidia-cuda-cupti` (for CUDA 12, with -cu12)"
        ) from None


def _check(status: int) -> None:
    if status == _TAKEN:
        raise Unavailable("a profiler has CUPTI, and keeps it until the process ends; use a fresh kernel")
    if status:
        raise Unavailable(f"CUPTI answered with error {status}")


def _callback_ids(cupti: Any) -> dict[int, bytes]:
    name = ctypes.c_char_p()
    ids = {}
    for number in range(1, _MOST_CALLBACK_IDS):
        if not cupti.cuptiGetCallbackName(_DRIVER_DOMAIN, number, ctypes.byref(name)):
            ids[number] = name.value or b""
    return {number: name for number, name in ids.items() if name in (_ALLOCATE, _MANAGED, _PITCHED, _FREE)}


@contextmanager
def tracing(allocated: Callable[[int, int], None], freed: Callable[[int], None]) -> Iterator[None]:
    cupti = _library()
    functions = _callback_ids(cupti)

    def on_call(_: object, _domain: int, number: int, data: Any) -> None:
        call = data.contents
        if call.site != _ON_EXIT or call.status[0]:
            return
        words = call.arguments
        if functions[number] == _FREE:
            freed(words[0])
            return
        if functions[number] == _PITCHED:
            pitch = _Word.from_address(words[1]).value
            size = pitch * words[3]
        else:
            size = words[1]
        address = _Word.from_address(words[0]).value
        allocated(address, size)

    callback = _Callback(on_call)
    subscriber = ctypes.c_void_p()
    _check(cupti.cuptiSubscribe(ctypes.byref(subscriber), callback, None))
    try:
        for number in functions:
            _check(cupti.cuptiEnableCallback(1, subscriber, _DRIVER_DOMAIN, number))
        yield
    finally:
        cupti.cuptiUnsubscribe(subscriber)
