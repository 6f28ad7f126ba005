"""For use inside a kernel on a real GPU: many kinds of CuPy work, and random sets of arrays and views."""

import hashlib
import warnings

import cupy as cp
import cupyx.scipy.ndimage
import cupyx.scipy.signal
import cupyx.scipy.sparse
import cupyx.scipy.special
import numpy
from cupyx import jit

warnings.simplefilter("ignore", FutureWarning)

_TWICE = 'extern "C" __global__ void twice(double* x) { x[threadIdx.x] *= 2; }'
_raw = cp.RawKernel(_TWICE, "twice")
_module = cp.RawModule(code=f"{_TWICE} // as a module")
_from_module = _module.get_function("twice")
_elementwise = cp.ElementwiseKernel("T x", "T y", "y = x * x + 1", "square")
_reduction = cp.ReductionKernel("T x", "T y", "x * x", "a + b", "y = a", "0", "norm")
_vectorized = cp.vectorize(lambda x: x + 1)


@cp.fuse()
def _fused(x):
    return x * x + x


@cp.fuse()
def _fused_with_slices(x):
    return x[0] + x[1]


@jit.rawkernel()
def _jitted(x):
    x[jit.threadIdx.x] *= 2


def _launched(kernel, x):
    row = x[0].copy()
    kernel((1,), (row.size,), (row,))
    return row


def run_battery():
    """Runs each kind of work, and returns how many results agreed with NumPy's. Any other raises."""
    h = numpy.random.default_rng(0).random((32, 32)) + 8 * numpy.eye(32)
    x = cp.asarray(h)
    sparse = cupyx.scipy.sparse.csr_matrix(x)
    cp.random.seed(1)
    first = cp.random.rand(8).get()
    cp.random.seed(1)
    pairs = [
        (cp.exp(x) + x, numpy.exp(h) + h),
        (x.astype("f4").T.copy(), h.T),
        (x.sum(), h.sum()),
        (x.max(axis=0), h.max(axis=0)),
        (x.cumsum(), h.cumsum()),
        (x[x > 1], h[h > 1]),
        (cp.sort(x), numpy.sort(h)),
        (cp.partition(x.ravel(), 5)[5], numpy.partition(h.ravel(), 5)[5]),
        (cp.concatenate([x, x]), numpy.concatenate([h, h])),
        (cp.histogram(x, 4)[0], numpy.histogram(h, 4)[0]),
        (x @ x, h @ h),
        (cp.einsum("ij,ij->i", x, x), (h * h).sum(1)),
        (cp.linalg.inv(x), numpy.linalg.inv(h)),
        (cp.linalg.svd(x, compute_uv=False), numpy.linalg.svd(h, compute_uv=False)),
        (cp.fft.fft(x), numpy.fft.fft(h)),
        (cp.fft.fft2(x), numpy.fft.fft2(h)),
        (sparse @ x[0], h @ h[0]),
        ((sparse @ sparse).toarray(), h @ h),
        (cp.random.rand(8), first),
        (cp.random.default_rng(3).random(8), cp.random.default_rng(3).random(8).get()),
        (cupyx.scipy.ndimage.maximum_filter(x, 99), numpy.full_like(h, h.max())),
        (cupyx.scipy.signal.lfilter(cp.ones(1), cp.asarray([1.0, -1.0]), x[0]), h[0].cumsum()),
        (cupyx.scipy.special.expit(x), 1 / (1 + numpy.exp(-h))),
        (_elementwise(x), h * h + 1),
        (_reduction(x), (h * h).sum()),
        (_vectorized(x), h + 1),
        (_fused(x), h * h + h),
        (_fused_with_slices(x), h[0] + h[1]),
        *((_launched(kernel, x), 2 * h[0]) for kernel in (_raw, _from_module, _module.get_function("twice"), _jitted)),
    ]
    for result, expected in pairs:
        numpy.testing.assert_allclose(result.get(), expected, rtol=1e-5, atol=1e-9)
    return len(pairs)


def random_set(seed):
    """Makes arrays, views of several kinds and a sparse matrix's parts, with holes between them in the pool."""
    random = numpy.random.default_rng(seed)
    arrays = []
    for _ in range(24):
        shape = tuple(random.integers(1, 40, random.integers(1, 5)))
        dtype = numpy.dtype(random.choice(["u1", "i4", "f2", "f8", "c8"]))
        values = numpy.frombuffer(random.bytes(int(numpy.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
        array = cp.asarray(values)
        views = [array, array.T, array[::-2], array.ravel()[array.size // 2 :], array.view("u1"), array[..., :1]]
        arrays += [view for view in views if random.random() < 0.4]
    return [*arrays, cupyx.scipy.sparse.csr_matrix(cp.asarray(numpy.diag(random.random(9))))]


def fingerprint(arrays):
    total = hashlib.sha256()
    for array in arrays:
        values = array.get() if isinstance(array, cp.ndarray) else array.toarray().get()
        total.update(f"{id(array)} {array.shape} {getattr(array, 'strides', '')}".encode() + values.tobytes())
    return total.hexdigest()
