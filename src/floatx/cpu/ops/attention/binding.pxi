cdef extern from "ops/attention/job.h" nogil:
    enum:
        FX_TOKEN_TILE

    ctypedef struct fx_tokens:
        const fx_tensor *tensor
        const uint8_t *centres

    ctypedef struct fx_segment:
        fx_tokens keys, values
        int64_t position, skip, n_tokens

    ctypedef struct fx_attention:
        const float *queries
        int64_t n_heads, n_rows, key_size, value_size, n_queries
        const fx_segment *segments
        int64_t n_segments, n_tokens
        const fx_tensor *mask
        bint causal
        int64_t window
        float scale, softcap
        float *out
        float *lse

    bint fx_attend(const fx_attention *call, int threads)
    bint fx_put_finite(uint8_t *to, int64_t step, const uint8_t *source, int64_t n_heads,
                       int64_t n_bytes, fx_format format)


TOKEN_TILE = FX_TOKEN_TILE


cdef fx_tokens tokens_of(Tensor tensor, centres) except *:
    return fx_tokens(&tensor.c, address(centres))


def attend(queries, context, Tensor mask, scoring, out, lse, int threads):
    """Fills the aligned float32 `out` and `lse`, which is not empty."""
    cdef fx_attention c
    c.queries = <float *>address(queries)
    c.out, c.lse = <float *>address(out), <float *>address(lse)
    c.n_queries, c.key_size = queries.shape[-2:]
    c.n_heads, c.n_tokens, c.value_size = context.n_heads, context.n_tokens, context.value_size
    c.n_rows, c.n_segments = lse.size // c.n_heads, len(context.segments)
    c.mask = NULL if mask is None else &mask.c
    c.window = context.window
    c.causal, c.scale, c.softcap = scoring

    room = empty(c.n_segments * sizeof(fx_segment) // sizeof(int64_t), np.int64)
    cdef fx_segment *segments = <fx_segment *>address(room)
    for i, s in enumerate(context.segments):
        segments[i] = fx_segment(tokens_of(s.keys, s.key_centres),
                                 tokens_of(s.values, s.value_centres),
                                 s.position, s.skip, s.n_tokens)
    c.segments = segments
    cdef bint done
    with nogil:
        done = fx_attend(&c, threads)
    raise_if_fault(FX_NO_FAULT if done else FX_NO_MEMORY)


def put_tokens(exact, int64_t slot, tuple keys not None, tuple values not None):
    """Copies tokens into a cache's `exact`, from that slot on, and returns their number.

    They are from `contiguous_floats`. It returns 0 unless they are finite, and fit as they are.
    """
    held, shape, format = exact.shape, keys[1], exact.dtype.type.__name__
    if not (keys[2] == values[2] == format and shape == values[1] and len(shape) == len(held) - 1):
        return 0
    cdef int64_t n = shape[-2], room = held[-2], n_heads = 1, axis
    for axis in range(len(shape) - 2):
        if shape[axis] != held[axis + 1]:
            return 0
        n_heads *= shape[axis]
    if shape[-1] != held[-1] or slot + n > room:
        return 0
    cdef int64_t token_bytes = held[-1] * exact.itemsize
    cdef uint8_t *to = address(exact) + slot * token_bytes
    for memory in keys[0], values[0]:
        if not fx_put_finite(to, room * token_bytes, first_float(memory), n_heads, n * token_bytes,
                             FORMAT_IDS[format]):
            return 0
        to += n_heads * room * token_bytes
    return n
