cdef extern from "ops/quantize/job.h" nogil:
    ctypedef int fx_scale_rule
    ctypedef int fx_maximum_of

    ctypedef struct fx_element_options:
        bint saturate, through_bf16

    ctypedef struct fx_integer_options:
        bint searches
        const fx_tensor *importance

    int64_t fx_block_maxima(const fx_tensor *source, const fx_tensor *target, fx_maximum_of of,
                            int threads)
    void fx_compute_scales(float *maxima, int64_t n, fx_scale_rule rule, fx_format element,
                           float global_scale, void *scales, int threads)
    int64_t fx_encode_elements(const fx_tensor *source, const fx_tensor *target,
                               fx_element_options options, int threads)
    int64_t fx_encode_gguf(const fx_tensor *source, const fx_tensor *target,
                           const fx_tensor *importance, int threads)
    int64_t fx_encode_rowwise(const fx_tensor *source, const fx_tensor *target, int threads)
    int64_t fx_integer_scales(const fx_tensor *source, const fx_tensor *target,
                              fx_integer_options options, int threads)
    int64_t fx_round_integers(const fx_tensor *source, const fx_tensor *target,
                              fx_format quotient_format, int threads)


def block_maxima(Tensor source not None, Tensor target not None, str of, bint check, int threads):
    cdef fx_maximum_of kind = MAXIMA.index(of)
    cdef int64_t fault
    with nogil:
        fault = fx_block_maxima(&source.c, &target.c, kind, threads)
    raise_if_fault(fault)


def compute_scales(maxima, str rule, str element, global_scale, scales, int threads):
    cdef float *first = <float *>address(maxima)
    cdef int64_t n = maxima.size
    cdef fx_scale_rule rule_id = list(SCALE_RULES).index(rule)
    cdef fx_format format = FORMAT_IDS[element]
    cdef float number = 1 if global_scale is None else global_scale.item()
    cdef uint8_t *out = address(scales)
    with nogil:
        fx_compute_scales(first, n, rule_id, format, number, out, threads)


def encode_elements(Tensor source not None, Tensor target not None, bint saturate,
                    bint through_bf16, bint check, int threads):
    cdef fx_element_options options = fx_element_options(saturate, through_bf16)
    cdef int64_t fault
    with nogil:
        fault = fx_encode_elements(&source.c, &target.c, options, threads)
    raise_if_fault(fault)


def encode_gguf(Tensor source not None, Tensor target not None, Tensor importance, int threads):
    cdef const fx_tensor *weights = NULL if importance is None else &importance.c
    cdef int64_t fault
    watch_signals()
    with nogil:
        fault = fx_encode_gguf(&source.c, &target.c, weights, threads)
    raise_if_interrupted()
    raise_if_fault(fault)


def encode_rowwise(Tensor source not None, Tensor target not None, bint check, int threads):
    cdef int64_t fault
    with nogil:
        fault = fx_encode_rowwise(&source.c, &target.c, threads)
    raise_if_fault(fault)


def integer_scales(Tensor source not None, Tensor target not None, bint searches,
                   Tensor importance, int threads):
    cdef const fx_tensor *weights = NULL if importance is None else &importance.c
    cdef fx_integer_options options = fx_integer_options(searches, weights)
    cdef int64_t fault
    watch_signals()
    with nogil:
        fault = fx_integer_scales(&source.c, &target.c, options, threads)
    raise_if_interrupted()
    raise_if_fault(fault)


def round_integers(Tensor source not None, Tensor target not None, str quotients, int threads):
    cdef fx_format format = FORMAT_IDS[quotients]
    cdef int64_t fault
    with nogil:
        fault = fx_round_integers(&source.c, &target.c, format, threads)
    raise_if_fault(fault)
