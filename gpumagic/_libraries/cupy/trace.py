"""Reports each allocation and free in CuPy's pools, on the thread that starts it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gpumagic._core.interrupts import repeat_dropped_interrupt
from gpumagic._core.patching import around_calls
from gpumagic._libraries.tracing import QueueTracer


def install_hook(cupy: Any, note: Callable[[int, int, int], None]) -> Callable[[], None]:
    """Installs a hook on CuPy's pools, and returns the function that removes it.

    `note` is told the device, the address and the change in bytes.
    """

    class Hook(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = f"gpumagic-{id(note)}"

        def malloc_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
            if mem_ptr:
                note(device_id, mem_ptr, mem_size)

        def free_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
            note(device_id, mem_ptr, -mem_size)

    def remove() -> None:
        if hook.name in cupy.cuda.memory_hook.get_memory_hooks():
            hook.__exit__()

    hook = Hook()
    hook.__enter__()
    hooks = ExitStack()
    hooks.callback(remove)
    # A free runs in a destructor, where Python drops every exception.
    hooks.enter_context(around_calls(sys, "unraisablehook", repeat_dropped_interrupt))
    return hooks.close


class HookTracer(QueueTracer):
    """The `Tracer` for CuPy."""

    def __init__(self, cupy: Any) -> None:
        super().__init__()
        self._remove_hook = install_hook(cupy, self.note)

    def stop(self) -> None:
        self._remove_hook()
