"""A move changes no result: arrays keep their streams, and stay where something has their address."""

import ctypes
import sys

import pytest

from gpumagic._core.errors import UnknownVersion
from gpumagic._heap.objects import collector_paused
from gpumagic._heap.scan import Scan
from tests.moving.test_offload import offloaded


class Array:
    pass


@pytest.fixture
def export():
    """Gives an object a reference that Python cannot see, as DLPack does, until the test ends."""
    addresses = []

    def add_reference(value):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        addresses.append(id(value))

    yield add_reference
    for address in addresses:
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))


def unseen(array):
    with collector_paused():
        # The second finds the dicts of locals that the first has made.
        return [Scan([Array]).unseen.get(id(array), 0) for _ in range(2)]


@pytest.mark.newest_only
def test_the_export_of_a_local_or_an_argument_is_counted_once(export):
    def in_a_generator():
        local = Array()
        before = unseen(local)
        export(local)
        yield before, unseen(local)

    local = Array()
    assert unseen(local) == [0, 0]
    export(local)
    assert unseen(local) == [1, 1]
    assert list(in_a_generator()) == [([0, 0], [1, 1])]


def test_counts_that_would_hide_an_export_are_refused(monkeypatch):
    count = sys.getrefcount
    monkeypatch.setattr("sys.getrefcount", lambda value: count(value) - (type(value) is not list))
    with pytest.raises(UnknownVersion, match="does not count references as expected"), collector_paused():
        Scan([Array])


def test_an_exported_local_stays(moving_kernel):
    moving_kernel.run("""
        import gpumagic
        def offload(array): return gpumagic.offload(array).gpus[0]
        def main():
            exported, plain = filled(MIB), filled(MIB)
            export = Native(exported)
            return offload(exported).moved_bytes, offload(plain).moved_bytes
    """)
    assert moving_kernel.run("main()").result == f"(0, {2**20})"


def test_an_array_stays_while_one_of_an_unknown_library_wraps_it(moving_kernel):
    moving_kernel.run("""
        class Foreign:
            def __init__(self, owner): self.owner, self.interface = owner, {"data": (owner.data.ptr, False)}
            __cuda_array_interface__ = property(lambda self: self.interface)
        a, b = filled(MIB), filled(MIB)
        wrapper = Foreign(a)
    """)
    assert "Skipped 1 MiB of a" in moving_kernel.run("%gpuoffload a b").text
    assert offloaded(moving_kernel) == {"b": 1}


def test_nothing_moves_beside_a_library_whose_arrays_cannot_be_read(moving_kernel):
    moving_kernel.run("""
        import sys, types
        sys.modules["rmm"] = types.ModuleType("rmm"); sys.modules["rmm"].__file__ = "rmm.py"
        a = filled(MIB)
    """)
    outcome = moving_kernel.attempt("%gpuoffload a")
    assert (outcome.error, "RMM's arrays can be read" in outcome.text) == ("Refused", True), outcome.text


@pytest.mark.parametrize("move", ["%gpuoffload a c\n%gpuoffload --undo", "%gpureset --compact"])
def test_a_cupy_array_comes_back_on_its_stream_whichever_is_current(request, moving_kernel, move):
    # The stand-in makes no streams, and the pool takes a stream's handle only as a key.
    stream = "cp.cuda.Stream()" if request.node.get_closest_marker("gpu") else "cp.cuda.stream._BaseStream(handle, 0)"
    moving_kernel.run(f"""
        first, second = ({stream} for handle in (4096, 8192))
        with first:
            cp.empty(64 * MIB, "u1")
            a, b = cp.empty(MIB, "u1"), cp.empty(MIB, "u1")
        cp.empty(64 * MIB, "u1")
        c = cp.empty(2 * MIB, "u1")
    """)
    moving_kernel.run(f"second.use()\n{move}\ncp.cuda.Stream.null.use();")
    moving_kernel.run("""
        addresses = [a.data.ptr, c.data.ptr]
        del a, c
        with first: of_first = cp.empty(MIB, "u1")
        of_default = cp.empty(2 * MIB, "u1")
        assert [of_first.data.ptr, of_default.data.ptr] == addresses
    """)


PREFETCHER = """
    class Prefetcher:
        def __init__(self, stream):
            self.stream, self.number = stream, 0
            with torch.cuda.stream(stream): mib(512)
            self.preload()
        def preload(self):
            self.number += 1
            with torch.cuda.stream(self.stream): self.ahead = torch.full((2**22,), float(self.number), device="cuda")
        def next(self):
            torch.cuda.current_stream().wait_stream(self.stream)
            batch = self.ahead
            batch.record_stream(torch.cuda.current_stream())
            self.preload()
            return batch
    def train():
        global batch
        seen = []
        for _ in range(3):
            torch.cuda._sleep(4 * 10**8)
            seen.append(batch.max())
            batch = loader.next()
        return list(map(int, seen))
    loader = Prefetcher(torch.cuda.Stream()); batch = loader.next()
    assert train() == [1, 2, 3]
"""


@pytest.mark.gpu
@pytest.mark.parametrize("move", ["%gpuoffload batch\n%gpuoffload --undo", "%gpureset --compact"])
def test_a_prefetcher_reads_the_right_batch(torch_kernel, move):
    torch_kernel.run(PREFETCHER)
    assert "Skipped" not in torch_kernel.run(move).text
    assert torch_kernel.value("train()") == [4, 5, 6]


@pytest.mark.gpu
def test_a_tensor_keeps_a_stream_that_has_no_name_and_stays_on_an_external_one(torch_kernel):
    torch_kernel.run("""
        import cupy
        with torch.cuda.stream(torch.cuda.Stream()): own, handle = mib(4), torch.cuda.current_stream().cuda_stream
        of_cupy = cupy.cuda.Stream()
        with torch.cuda.stream(torch.cuda.ExternalStream(of_cupy.ptr)): other = mib(8)
    """)
    assert "Skipped 8 MiB of other: it belongs to a stream" in torch_kernel.run("%gpuoffload own other").text
    torch_kernel.run("%gpuoffload --undo")
    streams = "[segment['stream'] for segment in torch.cuda.memory_snapshot() if segment['address'] == own.data_ptr()]"
    assert torch_kernel.value(f"{streams} == [handle]")
    text = torch_kernel.run("external = torch.cuda.ExternalStream(of_cupy.ptr)\n%gpuoffload own").text
    assert "external is an external stream" in text


@pytest.mark.gpu
def test_what_a_numba_kernel_has_captured_stays(torch_kernel):
    torch_kernel.run("""
        import cupy, numpy
        numpy.row_stack = numpy.vstack  # which numba-cuda needs, and NumPy 2.5 has dropped
        from numba import cuda
        TENSOR, ARRAY, free = torch.ones(MIB, device="cuda"), cupy.ones(MIB, "f4"), [mib(8), cupy.ones(MIB)]
        @cuda.jit
        def add(out): out[0] = TENSOR[0] + ARRAY[0]
        add[1, 1](free[1])
    """)
    assert "a Numba kernel has its address" in torch_kernel.run("%gpuoffload TENSOR ARRAY free").text
    assert offloaded(torch_kernel) == {"free": 16}


@pytest.mark.gpu
def test_a_graph_of_cudas_bindings_is_known_without_cupy(torch_kernel):
    torch_kernel.run(
        "from cuda.bindings import driver; a, graphs = mib(4), {'step': driver.cuGraphCreate(0)[1]}; mib(64);"
    )
    assert "a live CUDA graph may use" in torch_kernel.run("%gpuoffload a").text
    assert torch_kernel.reset() == 0
    assert torch_kernel.attempt("%gpureset --compact").error == "Refused"
    assert "Offloaded 4 MiB" in torch_kernel.run("del graphs\n%gpuoffload a").text
    assert torch_kernel.value("'cupy' in __import__('sys').modules") is False


@pytest.mark.gpu
def test_wrapper_subclasses_keep_nothing_from_moving(torch_kernel):
    torch_kernel.run("""
        import torch.distributed as dist
        from torch.distributed.tensor import DTensor, init_device_mesh
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        sharded = DTensor.from_local(torch.ones(MIB, device="cuda"), init_device_mesh("cuda", (1,)), run_check=False)
        jagged = torch.nested.nested_tensor([torch.ones(3, 8), torch.ones(5, 8)], layout=torch.jagged, device="cuda")
        plain = mib(8)
    """)
    torch_kernel.run("%gpuoffload --all")
    assert offloaded(torch_kernel)["plain"] == 8
    torch_kernel.run("%gpuoffload --undo\n%gpureset --compact")
    assert torch_kernel.value("[sharded.to_local().sum().item(), jagged.values().sum().item()]") == [2**20, 64]
