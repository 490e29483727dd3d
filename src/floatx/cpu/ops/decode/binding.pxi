cdef extern from "ops/decode/job.h" nogil:
    ctypedef struct fx_decode_options:
        fx_format dtype
        bint round_operands, fresh
        int threads

    void fx_decode(const fx_tensor *tensor, const int64_t *indices, int64_t n_rows, void *out,
                   fx_decode_options options)


def decode(Tensor tensor not None, indices, out, str dtype, bint round_operands, bint fresh,
           int threads):
    cdef const int64_t *rows = <const int64_t *>address(indices)
    cdef int64_t n_rows = tensor.c.rows if indices is None else indices.size
    cdef uint8_t *destination = address(out)
    cdef fx_decode_options options
    options.dtype, options.round_operands = FORMAT_IDS[dtype], round_operands
    options.fresh, options.threads = fresh, threads
    with nogil:
        fx_decode(&tensor.c, rows, n_rows, destination, options)
