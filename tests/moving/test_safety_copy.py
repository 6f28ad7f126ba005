"""What parking copies, and when it says that the values are safe."""

import pytest

from tests.support.kernels import MIB

ADAPTER = "gpumagic._libraries.cupy.Adapter"


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        (f"'{ADAPTER}.inspect', side_effect=KeyError('layout')", "not all of CuPy's arrays can be read (KeyError"),
        (f"'{ADAPTER}.inspect', return_value=Findings([], [])", "50 MiB of CuPy's memory is in no array"),
        ("'gpumagic._libraries.cupy.rescue.CupyRescuer.arrays', side_effect=TypeError", "cannot be listed"),
    ],
)
@pytest.mark.newest_only
def test_arrays_that_cannot_be_read_have_no_copy(moving_kernel, patch, words):
    kernel = moving_kernel
    kernel.run(f"""
        import gpumagic
        from unittest import mock
        from gpumagic._libraries.readings import Findings
        a = filled(50 * MIB); before = digest(a)
        mock.patch({patch}).start()
    """)
    outcome = kernel.attempt("%gpupark")
    assert (outcome.error, words in outcome.text, kernel.process_bytes() > 0) == ("Refused", True, True), outcome.text
    kernel.run("report = gpumagic.park(force=True); gpumagic.resume()")
    assert kernel.value("[report.parked, report.is_safe, digest(a) == before]") == [True, False, True]


def test_only_memory_that_is_allocated_is_read(moving_kernel):
    moving_kernel.run("""
        import gpumagic
        def borrow(address, size, **layout):
            memory = cp.cuda.UnownedMemory(address, size, None, 0)
            return cp.ndarray(dtype="u1", memptr=cp.cuda.MemoryPointer(memory, 0), **layout)
        owner = cp.cuda.Memory(4 * MIB)
        # Its last element is the owner's last byte, but its memory claims almost a whole row more.
        column = borrow(owner.ptr + MIB - 1, 4 * MIB, shape=(4,), strides=(MIB,))
        # Not the address of a freed block, which the next mapping would be given.
        stale = borrow(2**20, 64 * MIB, shape=(64 * MIB,))
        report = gpumagic.park(); gpumagic.resume()
    """)
    assert moving_kernel.value("[report.is_safe, report.copy_bytes]") == [True, 3 * MIB + 1]


@pytest.mark.newest_only
def test_after_a_failed_checkpoint_changed_data_comes_from_the_copy(moving_kernel):
    moving_kernel.run("""
        from cuda.bindings import driver
        from unittest import mock
        from gpumagic._device.protocols import CudaError
        a = filled(MIB)
        def spoil():
            raise CudaError("CUDA_ERROR_UNKNOWN")
        mock.patch("gpumagic._device.checkpoint.ProcessCheckpoint.take", side_effect=spoil).start()
        matches = __import__("gpumagic._moving.parking.safety_copy", fromlist="*").SafetyCopy.matches_gpu
        def spoil_and_compare(copy):
            assert not driver.cuMemcpyHtoD(a.data.ptr + 999, b"spoilt", 6)[0]
            return matches(copy)
        mock.patch("gpumagic._moving.parking.safety_copy.SafetyCopy.matches_gpu", spoil_and_compare).start()
    """)
    text = moving_kernel.attempt("%gpupark").text
    assert all(words in text for words in ("could not park", "no longer has the data", "values are safe")), text
    moving_kernel.run("import numpy; assert (a.get() == numpy.random.default_rng(0).integers(0, 256, MIB, 'u1')).all()")


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_every_kind_of_array_survives_a_restore_that_fails(start_kernel, allocator):
    kernel = start_kernel("real", {"PYTORCH_CUDA_ALLOC_CONF": allocator})
    kernel.run("""
        import cupy as cp, numba.cuda, numpy, torch
        from unittest import mock
        from gpumagic._device.protocols import CudaError
        sparse = [torch.eye(4).to_sparse().cuda(), torch.eye(4).to_sparse_csr().cuda()]
        jagged = torch.nested.nested_tensor([torch.ones(3, 8), torch.ones(5, 8)], layout=torch.jagged, device="cuda")
        scripted = torch.jit.script(torch.nn.Linear(4096, 4096)).cuda()
        weight = scripted.weight.detach().cpu()
        of_numba = numba.cuda.to_device(numpy.arange(12).reshape(3, 4))
        table = torch.ones(8192, 4096, device="cuda")
        column, backwards = cp.asarray(table[:, -1]), cp.arange(9)[::-1]
        stale = cp.asarray(torch.ones(2**26, device="cuda"))
        stale = cp.ndarray(9, "f4", cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(stale.data.ptr, 2**28, None, 0), 0))
        error = CudaError("CUDA_ERROR_NOT_SUPPORTED")
        mock.patch("gpumagic._device.checkpoint.ProcessCheckpoint.restore", side_effect=error).start()
        %gpupark
    """)
    assert "the arrays' values are safe" in kernel.attempt("pass").text
    kernel.run("""
        assert all(torch.equal(tensor.to_dense(), torch.eye(4)) for tensor in sparse) and jagged._values.sum() == 64
        assert torch.equal(scripted.weight, weight) and of_numba.copy_to_host().sum() == 66
        assert column.get().sum() == 8192 and backwards.get().tolist() == list(range(8, -1, -1))
    """)
