# The encoders of elements and of GGUF blocks. include/floatx/encode.h says what each call does.

cdef extern from "floatx/encode.h" nogil:
    """
    #define FX_DESCRIBE_RULE(name, format) #name " " #format,
    static const char *const fx_scale_rules[] = {FX_SCALE_RULES(FX_DESCRIBE_RULE)};
    """
    ctypedef int fx_scale_rule
    ctypedef int fx_maximum_of
    enum:
        FX_SCALE_RULE_COUNT
    const char **fx_scale_rules
    const char *FX_GGUF_ENCODERS

    ctypedef struct fx_element_options:
        bint saturate, through_bf16

    void fx_block_maxima(const c.fx_tensor *source, const c.fx_tensor *target, fx_maximum_of of,
                         int64_t *fault, int threads)
    void fx_compute_scales(float *maxima, int64_t n, fx_scale_rule rule, c.fx_format element,
                           float global_scale, void *scales, int threads)
    void fx_encode_elements(const c.fx_tensor *source, const c.fx_tensor *target,
                            fx_element_options options, int64_t *fault, int threads)
    void fx_encode_gguf(const c.fx_tensor *source, const c.fx_tensor *target,
                        const c.fx_tensor *importance, int64_t *fault, int threads)


# The dtype of each rule's scales, in the order of fx_scale_rule.
SCALE_RULES = dict([fx_scale_rules[i].decode().split() for i in range(FX_SCALE_RULE_COUNT)])
GGUF_ENCODERS = tuple(FX_GGUF_ENCODERS.decode().split())


def block_maxima(Tensor source not None, Tensor target not None, str of, fault, int threads):
    """`of` is "magnitudes", "values" or "negated". Here and below, `fault` is one int64."""
    cdef fx_maximum_of kind = ("magnitudes", "values", "negated").index(of)
    cdef int64_t *position = <int64_t *>address(fault)
    with nogil:
        fx_block_maxima(&source.c, &target.c, kind, position, threads)


def compute_scales(maxima, str rule, str element, global_scale, scales, int threads):
    """`global_scale` is one float32, or None. The arrays are contiguous."""
    cdef float *first = <float *>address(maxima)
    cdef int64_t n = maxima.size
    cdef fx_scale_rule rule_id = list(SCALE_RULES).index(rule)
    cdef c.fx_format format = FORMAT_IDS[element]
    cdef float number = 1 if global_scale is None else global_scale.item()
    cdef uint8_t *out = address(scales)
    with nogil:
        fx_compute_scales(first, n, rule_id, format, number, out, threads)


def encode_elements(Tensor source not None, Tensor target not None, bint saturate,
                    bint through_bf16, fault, int threads):
    cdef fx_element_options options = fx_element_options(saturate, through_bf16)
    cdef int64_t *position = <int64_t *>address(fault)
    with nogil:
        fx_encode_elements(&source.c, &target.c, options, position, threads)


def encode_gguf(Tensor source not None, Tensor target not None, Tensor importance, fault,
                int threads):
    cdef const c.fx_tensor *weights = NULL if importance is None else &importance.c
    cdef int64_t *position = <int64_t *>address(fault)
    watch_signals()
    with nogil:
        fx_encode_gguf(&source.c, &target.c, weights, position, threads)
    raise_if_interrupted()
