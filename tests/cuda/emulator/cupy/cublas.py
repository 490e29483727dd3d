"""The stand-in has no `matmul`, as the precision of CuPy's depends on the environment."""

import numpy as np

from . import cuda
from ._array import computed


def gemm(transa, transb, a, b, out):
    assert transa == transb == "N"
    assert a.ndim == b.ndim == 2
    assert a.dtype == b.dtype == out.dtype == np.float32
    cuda.synchronising("cuBLAS")
    return computed(np.matmul, a, b, out=out)
