cdef extern from "ops/linear/job.h" nogil:
    bint fx_linear(const fx_tensor *x, const fx_tensor *weights, float *out, bint int8, int threads)


cdef enum:
    BLAS_ROWS = 64

LINEAR_PANEL_ROWS = (BLAS_ROWS, float("inf"))


cdef int multiply(const fx_tensor *x, Tensor weights, float *out, bint int8, int threads) except -1:
    cdef bint done
    with nogil:
        done = fx_linear(x, &weights.c, out, int8, threads)
    return raise_if_fault(FX_NO_FAULT if done else FX_NO_MEMORY)


def linear(Tensor x not None, Tensor weights not None, out, bint int8, int threads):
    multiply(&x.c, weights, <float *>address(out), int8, threads)


def apply_layer(tuple x not None, Tensor weights not None, bias, bint int8, int threads):
    """`x @ weights.T + bias` as a new array, or None if x does not fit or the verb has more to do.

    `x` is from `contiguous_floats`, and `bias` is checked and contiguous.
    """
    cdef fx_tensor rows
    cdef int64_t m, n, n_outputs = weights.c.rows
    memory, shape, format = x
    memset(&rows, 0, sizeof(rows))
    describe_matrix(&rows, first_float(memory), shape, format)
    int8 &= weights.takes_int8
    if rows.cols != weights.c.cols or not (n_outputs and rows.cols and rows.rows):
        return None
    if rows.rows >= BLAS_ROWS and not int8:
        return None

    out = empty(PyTuple_GetSlice(shape, 0, PyTuple_Size(shape) - 1) + (n_outputs,), FLOAT32)
    cdef float *sums = <float *>address(out)
    cdef const float *offsets = <float *>address(bias)
    multiply(&rows, weights, sums, int8, threads)
    for m in range(rows.rows if offsets else 0):
        for n in range(n_outputs):
            sums[m * n_outputs + n] += offsets[n]
    return out
