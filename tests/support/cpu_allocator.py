"""For use inside a simulated kernel: PyTorch's CPU tensors, reported as its CUDA allocator reports GPU tensors.

The tensors, their lifetimes and their call stacks are real. The counters and the history are imitations.
"""

import sys
import time
import weakref
from collections import deque
from contextlib import nullcontext
from functools import cache
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpumagic._libraries.torch import Adapter
from gpumagic._libraries.tracing import stack_from
from gpumagic._setup.runtime import this_runtime
from gpumagic._simulator.gpu_monitor import TOTAL_BYTES
from gpumagic._simulator.library import SimulatedLibraries
from gpumagic._snapshot import allocations


@cache
def _frame(filename, line, name):
    return {"filename": filename, "line": line, "name": name}


def _frames():
    stack = [frame for frame in stack_from(sys._getframe()) if frame[0] != __file__]
    # A GPU's backward pass runs on a thread of its own, which has none of the caller's frames.
    engine = [index for index, (*_, name) in enumerate(stack) if name == "_engine_run_backward"]
    return [_frame(*frame) for frame in (stack[: engine[-1]] if engine else stack)]


class Allocator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.blocks = {}
        self.history = None
        self.context = None
        self.snapshots = 0
        self.fraction = 1.0
        self.sizes = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
        self.counts = dict.fromkeys(("allocated", "freed"), 0)

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        missing_bytes = self.count(result)
        if not missing_bytes:
            return result
        live_bytes = self.sizes["current"]
        del result
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {missing_bytes} bytes. {int(self.fraction * TOTAL_BYTES)} bytes"
            f" allowed; Of the allocated memory {live_bytes} bytes is allocated by PyTorch."
        )

    def count(self, result):
        """Counts an operation's new tensors, and gives the size of the first that finds no room."""
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                address = storage.data_ptr()
                if address and address not in self.blocks:
                    if self.sizes["current"] + storage.nbytes() > self.fraction * TOTAL_BYTES:
                        return storage.nbytes()
                    self.note("alloc", address, storage.nbytes())
                    weakref.finalize(storage, self.note, "free_requested", address, storage.nbytes()).atexit = False
        return 0

    def set_fraction(self, fraction, ordinal=0):
        self.fraction = fraction

    def note(self, action, address, size):
        block = size + -size % 512
        counter = "allocated" if action == "alloc" else "freed"
        if action == "alloc":
            self.blocks[address] = block
        else:
            del self.blocks[address]
        self.sizes[counter] += block
        self.sizes["current"] = self.sizes["allocated"] - self.sizes["freed"]
        self.sizes["peak"] = max(self.sizes["peak"], self.sizes["current"])
        self.counts[counter] += 1
        if self.history is not None:
            entry = {"action": action, "addr": address, "size": size, "time_us": time.time_ns() // 1000}
            entry |= {"frames": _frames()} if self.context in ("all", action) else {}
            entries = [entry] if action == "alloc" else [entry, entry | {"action": "free_completed"}]
            self.history.extend(entry for entry in entries if entry["action"] not in self.skipped)

    def record(self, enabled, context=None, stacks=None, max_entries=None, *, skipped):
        self.history = enabled and deque(self.history or (), max_entries)
        self.context = context
        self.skipped = skipped

    def snapshot(self):
        self.snapshots += 1
        trace = list(self.history or ())
        if self.history is not None:
            self.history.append({"action": "snapshot", "addr": 0, "size": 0})
        return {"device_traces": [trace]}

    def statistics(self, ordinal):
        sizes = {"all": dict(self.sizes)}
        return {"allocated_bytes": sizes, "reserved_bytes": sizes, "allocation": {"all": dict(self.counts)}}

    def reset_peak(self, ordinal):
        self.sizes["peak"] = self.sizes["current"]

    def segments(self):
        kind = {"device": 0, "stream": 0, "segment_pool_id": (0, 0), "is_expandable": False}
        return [
            kind
            | {"address": address, "total_size": size, "allocated_size": size}
            | {"blocks": [{"address": address, "size": size, "requested_size": 0, "state": "active_allocated"}]}
            for address, size in self.blocks.copy().items()
        ]


class _Overlay(ModuleType):
    def __init__(self, **attributes):
        super().__init__(attributes["real"].__name__)
        vars(self).update(attributes)

    def __getattr__(self, name):
        return getattr(self.real, name)


class CpuAdapter(Adapter):
    def devices_of(self, tensors):
        return [0] * len(tensors)


def as_torch(allocator):
    """Gives the `torch` module, as if this were its CUDA allocator."""
    core = _Overlay(
        real=torch._C,
        _cuda_record_memory_history=allocator.record,
        _cuda_isHistoryEnabled=lambda: allocator.history is not None,
        _cuda_clearCublasWorkspaces=lambda: None,
        _cuda_memoryStats=allocator.statistics,
        _cuda_resetPeakMemoryStats=allocator.reset_peak,
    )

    def record(*arguments, skip_actions=()):
        core._cuda_record_memory_history(*arguments, skipped=skip_actions)

    memory = SimpleNamespace(_record_memory_history=record, _snapshot=allocator.snapshot)
    cuda = SimpleNamespace(
        memory=memory,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        get_allocator_backend=lambda: "native",
        get_per_process_memory_fraction=lambda ordinal=0: allocator.fraction,
        set_per_process_memory_fraction=allocator.set_fraction,
        is_current_stream_capturing=lambda: False,
        default_generators=(),
        get_device_capability=lambda ordinal: (9, 0),
        memory_stats_as_nested_dict=lambda ordinal: core._cuda_memoryStats(ordinal),
        memory_snapshot=allocator.segments,
        empty_cache=lambda: None,
        ipc_collect=lambda: None,
        max_memory_allocated=lambda: core._cuda_memoryStats(0)["allocated_bytes"]["all"]["peak"],
        current_stream=lambda: SimpleNamespace(cuda_stream=0),
        **{name: getattr(torch.cuda, name) for name in ("OutOfMemoryError", "CUDAGraph", "Stream")},
    )
    return _Overlay(real=torch, _C=core, cuda=cuda)


def install_for_moving():
    """Has gpumagic take CPU tensors for GPU tensors that it can move. PyTorch then seems to count nothing.

    It is for a kernel on the stand-in driver, whose memory is the host's too.
    """
    from cuda.bindings import driver

    class OnlyTorch(SimulatedLibraries):
        def __call__(self):
            return [adapter]

    def is_own(address):
        storage = torch.UntypedStorage._new_with_weak_ptr(address)
        return storage.resizable() and not storage.is_shared()

    driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(0)
    overlay = as_torch(Allocator())
    overlay._C._has_Standard_Deleter = is_own
    stream = SimpleNamespace(device_type=1, stream_id=0, cuda_stream=0)
    vars(overlay.cuda).update(get_allocator_backend=lambda: "other", stream=nullcontext)
    overlay.cuda.default_stream = overlay.cuda.current_stream = lambda *_: stream
    adapter = CpuAdapter(overlay)
    this_runtime().libraries = OnlyTorch()
    allocations._ALIGNED_BITS = 6


def install():
    """Returns what stands in for `torch.cuda`."""
    from gpumagic._simulator import arrays

    class OnlyTorch(SimulatedLibraries):
        def __call__(self):
            return [adapter]

    arrays.empty(1)  # for a context
    allocator = Allocator().__enter__()
    overlay = as_torch(allocator)
    adapter = CpuAdapter(overlay)
    this_runtime().libraries = OnlyTorch()
    allocations._ALIGNED_BITS = 6  # PyTorch aligns CPU tensors to 64 bytes
    return overlay.cuda
