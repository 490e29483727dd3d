cdef extern from "floatx/linear.h" nogil:
    bint fx_linear(const c.fx_tensor *x, const c.fx_tensor *weights, float *out, bint int8,
                   int threads)


# From here on, BLAS on decoded panels wins: with float32 activations, and with int8 ones.
LINEAR_PANEL_ROWS = (64, 192)


def linear(Tensor x not None, Tensor weights not None, out, bint int8, int threads):
    """Fills the contiguous float32 `out` with x @ weights.T. Neither is empty."""
    cdef float *destination = <float *>address(out)
    cdef bint done
    with nogil:
        done = fx_linear(&x.c, &weights.c, destination, int8, threads)
    if not done:
        raise MemoryError


def disable_dot_product():
    """For tests: makes this CPU act as one without VNNI or SDOT, until enable_dot_product."""
    c.fx_host.dot_product = False


def enable_dot_product():
    c.fx_init()
