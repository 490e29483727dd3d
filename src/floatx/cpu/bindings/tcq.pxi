cdef extern from "tcq_jobs.h" nogil:
    ctypedef enum fx_tcq_map:
        FX_TCQ_ROTATE, FX_TCQ_UNROTATE, FX_TCQ_WHITEN

    ctypedef struct fx_tcq_options:
        int k
        const float *levels
        float alpha
        bint float64

    int64_t fx_tcq_encode(const c.fx_tensor *x, fx_tcq_options options, uint8_t *out, int threads)
    int64_t fx_tcq_transform(const c.fx_tensor *x, fx_tcq_map map, uint8_t *out, int threads)


cdef dict TCQ_MAPS = {"rotate": FX_TCQ_ROTATE, "unrotate": FX_TCQ_UNROTATE, "whiten": FX_TCQ_WHITEN}


def tcq_encode(Tensor x not None, int bits, levels, float alpha, bint float64, out, bint check,
               int threads):
    """Encodes into the contiguous `out`. Returns the first group that cannot be encoded, or -1.

    A back end for which that answer costs a synchronisation returns -1 without `check`.
    """
    cdef fx_tcq_options options
    options.k, options.levels = bits, <const float *>address(levels)
    options.alpha, options.float64 = alpha, float64
    cdef uint8_t *destination = address(out)
    cdef int64_t refused
    watch_signals()
    with nogil:
        refused = fx_tcq_encode(&x.c, options, destination, threads)
    raise_if_interrupted()
    return refused


def tcq_transform(Tensor x not None, str name, out, bint check, int threads):
    """Applies "rotate", "unrotate" or "whiten" into the contiguous float32 `out`, as tcq_encode."""
    cdef fx_tcq_map map = TCQ_MAPS[name]
    cdef uint8_t *destination = address(out)
    cdef int64_t refused
    with nogil:
        refused = fx_tcq_transform(&x.c, map, destination, threads)
    return refused
