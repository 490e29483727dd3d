cdef extern from "ops/linear/job.h" nogil:
    bint fx_linear(const fx_tensor *x, const fx_tensor *weights, float *out, bint int8, int threads)


LINEAR_PANEL_ROWS = (64, float("inf"))


def linear(Tensor x not None, Tensor weights not None, out, bint int8, int threads):
    cdef float *destination = <float *>address(out)
    cdef bint done
    with nogil:
        done = fx_linear(&x.c, &weights.c, destination, int8, threads)
    if not done:
        raise MemoryError
