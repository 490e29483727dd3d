"""`cupy.cuda.cublas`. The stand-in has no `matmul`, whose precision depends on the environment."""

import ctypes

import ml_dtypes
import numpy as np

CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT = 0, 1, 68, -1
_DTYPES = {0: np.float32, 14: ml_dtypes.bfloat16}


def _matrix(start, kind, leading, rows, cols, transposed=False):
    """By columns."""
    if transposed:
        return _matrix(start, kind, leading, cols, rows).T
    assert leading >= rows
    size = np.dtype(_DTYPES[kind]).itemsize
    memory = (ctypes.c_char * (size * (leading * (cols - 1) + rows))).from_address(start)
    return np.ndarray((rows, cols), _DTYPES[kind], memory, strides=(size, size * leading))


def gemmEx(
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    A,
    Atype,
    lda,
    B,
    Btype,
    ldb,
    beta,
    C,
    Ctype,
    ldc,
    computeType,
    algo,
):
    from . import cuda

    if cuda.state.is_capturing:
        raise NotImplementedError(
            "calling cuBLAS API during stream capture is currently unsupported"
        )
    cuda.enqueue()
    assert (Atype, Ctype, computeType) == (Btype, 0, CUBLAS_COMPUTE_32F)
    assert [ctypes.c_float.from_address(number).value for number in (alpha, beta)] == [1, 0]
    a, b = _matrix(A, Atype, lda, m, k, transa), _matrix(B, Btype, ldb, k, n, transb)
    _matrix(C, Ctype, ldc, m, n)[...] = a.astype(np.float32) @ b.astype(np.float32)
