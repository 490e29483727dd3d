cdef extern from "ops/quantize/job.h" nogil:
    ctypedef struct fx_feedback:
        int64_t cols
        const int *order
        const float *pull
        const float *costs

    ctypedef struct fx_gguf_runs:
        int sub_block, together

    ctypedef struct fx_levels:
        float lowest, highest, precision, step
        const float *scales
        const float *biases
        int64_t group

    fx_gguf_runs fx_runs_of_gguf(fx_format format)
    int64_t fx_feed_gguf(const float *values, const fx_tensor *target, fx_feedback feedback,
                         int threads)
    int64_t fx_feed_levels(const float *values, int64_t rows, const fx_levels *levels,
                           fx_feedback feedback, float *out, int threads)


cdef fx_feedback feedback_of(order, pull, costs) except *:
    return fx_feedback(
        len(order), <int *>address(order), <float *>address(pull), <float *>address(costs)
    )


def gguf_runs(str format):
    cdef fx_gguf_runs runs = fx_runs_of_gguf(FORMAT_IDS[format])
    return runs.sub_block, runs.together


def feed_gguf(values, Tensor target not None, feedback, int threads):
    cdef const float *first = <float *>address(values)
    cdef fx_feedback how = feedback_of(feedback[0], feedback[1], feedback[2])
    cdef int64_t fault
    watch_signals()
    with nogil:
        fault = fx_feed_gguf(first, &target.c, how, threads)
    raise_if_interrupted()
    raise_if_fault(fault)


def feed_levels(values, spacing, scales, biases, int64_t group, feedback, out, int threads):
    cdef fx_levels levels
    levels.lowest, levels.highest, levels.precision, levels.step = spacing
    levels.scales, levels.group = <float *>address(scales), group
    levels.biases = NULL if biases is None else <float *>address(biases)
    cdef fx_feedback how = feedback_of(feedback[0], feedback[1], feedback[2])
    cdef const float *first = <float *>address(values)
    cdef float *found = <float *>address(out)
    cdef int64_t rows = len(values), fault
    watch_signals()
    with nogil:
        fault = fx_feed_levels(first, rows, &levels, how, found, threads)
    raise_if_interrupted()
    raise_if_fault(fault)
