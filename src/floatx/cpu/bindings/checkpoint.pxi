cdef extern from "transposed.h" nogil:
    void fx_decode_transposed(const c.fx_tensor *tensor, uint8_t *out, c.fx_format dtype,
                              int threads)


def decode_transposed(Tensor tensor not None, out, str dtype, int threads):
    """As `decode` of all rows, for a transposed layout whose last axis takes them in order."""
    cdef uint8_t *destination = address(out)
    cdef c.fx_format dtype_id = FORMAT_IDS[dtype]
    with nogil:
        fx_decode_transposed(&tensor.c, destination, dtype_id, threads)
