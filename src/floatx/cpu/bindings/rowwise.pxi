cdef extern from "rowwise_encode.h" nogil:
    int64_t fx_encode_rowwise(const c.fx_tensor *source, c.fx_format format, uint8_t *out,
                              int threads)


def encode_rowwise(Tensor source not None, str format, out, int threads, bint check):
    """Fills the contiguous `out`. Returns None, or the first row that the format cannot hold.

    The test costs nothing here, so it is made whatever `check` says.
    """
    cdef c.fx_format format_id = FORMAT_IDS[format]
    cdef uint8_t *destination = address(out)
    cdef int64_t bad_row
    with nogil:
        bad_row = fx_encode_rowwise(&source.c, format_id, destination, threads)
    return None if bad_row < 0 else bad_row
