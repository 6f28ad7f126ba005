"""Records each allocation and free in CuPy's pools, on the thread that starts it."""

from typing import Any

from gpumagic._libraries.tracing import QueueTracer


class HookTracer(QueueTracer):
    """The `Tracer` for CuPy."""

    def __init__(self, cupy: Any) -> None:
        super().__init__()
        note = self.note

        class Hook(cupy.cuda.MemoryHook):  # type: ignore[misc]
            name = f"gpumagic-{id(self)}"

            def malloc_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
                if mem_ptr:
                    note(device_id, mem_ptr, mem_size)

            def free_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
                note(device_id, mem_ptr, -mem_size)

        self._installed, self._hook = cupy.cuda.memory_hook.get_memory_hooks, Hook()
        self._hook.__enter__()

    def stop(self) -> None:
        if self._hook.name in self._installed():
            self._hook.__exit__()
