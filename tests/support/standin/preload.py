"""CuPy over the stand-in, for a template of kernels. Importing these calls no driver."""

import sys
from importlib import import_module

for name in ("tests.support.standin.cupy_stubs", "cupy", "cuda.bindings.driver"):
    import_module(name)

# CuPy loads this when it is first touched, and a starting kernel touches every module. It would swell the heap.
sys.modules.pop("cupy.testing", None)
