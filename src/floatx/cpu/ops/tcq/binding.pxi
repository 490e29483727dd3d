cdef extern from "ops/tcq/job.h" nogil:
    ctypedef int fx_tcq_map

    ctypedef struct fx_tcq_options:
        int k
        const float *levels
        float alpha
        bint float64

    int64_t fx_tcq_encode(const fx_tensor *x, fx_tcq_options options, uint8_t *out, int threads)
    int64_t fx_tcq_transform(const fx_tensor *x, fx_tcq_map map, uint8_t *out, int threads)


def tcq_encode(Tensor x not None, int bits, levels, float alpha, bint float64, out, bint check,
               int threads):
    cdef fx_tcq_options options
    options.k, options.levels = bits, <const float *>address(levels)
    options.alpha, options.float64 = alpha, float64
    cdef uint8_t *destination = address(out)
    cdef int64_t fault
    watch_signals()
    with nogil:
        fault = fx_tcq_encode(&x.c, options, destination, threads)
    raise_if_interrupted()
    raise_if_fault(fault)


def tcq_transform(Tensor x not None, str name, out, bint check, int threads):
    cdef fx_tcq_map map = TCQ_MAPS.index(name)
    cdef uint8_t *destination = address(out)
    cdef int64_t fault
    with nogil:
        fault = fx_tcq_transform(&x.c, map, destination, threads)
    raise_if_fault(fault)
