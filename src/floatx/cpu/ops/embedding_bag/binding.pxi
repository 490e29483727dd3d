cdef extern from "ops/embedding_bag/job.h" nogil:
    ctypedef enum fx_bag_mode:
        FX_BAG_SUM
        FX_BAG_MEAN
        FX_BAG_MAX

    ctypedef struct fx_bags:
        const fx_tensor *table
        const uint8_t *indices
        int index_bytes
        const uint8_t *weights
        const int64_t *bounds
        int64_t n_indices, n_bags, padding
        fx_bag_mode mode
        uint8_t *out
        bint fresh

    bint fx_embedding_bag(const fx_bags *bags, int threads)
    bint fx_embedding_bag_by_offsets(fx_bags bags, const uint8_t *offsets, int offset_bytes,
                                     bint has_last, int threads)


cdef tuple INDEX_DTYPES = (np.dtype(np.int64), np.dtype(np.int32))
cdef dict BAG_MODES = {"sum": FX_BAG_SUM, "mean": FX_BAG_MEAN, "max": FX_BAG_MAX}


def embedding_bag(Tensor table not None, bags, out, bint fresh, bint check, int threads):
    cdef fx_bags job
    job.table = &table.c
    job.indices, job.index_bytes = address(bags.indices), bags.indices.itemsize
    job.n_indices, job.weights = bags.indices.size, address(bags.weights)
    job.bounds, job.n_bags = <const int64_t *>address(bags.bounds), len(bags.bounds) - 1
    job.padding, job.mode = bags.padding, BAG_MODES[bags.mode]
    job.out, job.fresh = address(out), fresh
    cdef bint succeeded
    with nogil:
        succeeded = fx_embedding_bag(&job, threads)
    if not succeeded:
        raise Fault(0)


cdef bint is_vector(array, tuple dtypes) except -1:
    return array.dtype in dtypes and array.ndim == 1 and array.flags.c_contiguous


def pool_by_offsets(Tensor table not None, indices, offsets, weights, mode, bint has_last,
                    int threads):
    """The usual embedding_bag from unchecked NumPy arrays, as a new array.

    It gives None if an argument is wrong or would need converting. Run after another call has
    emptied the caches, the verb's own checks take as long as pooling 20,000 rows.
    """
    if not (is_vector(indices, INDEX_DTYPES) and is_vector(offsets, INDEX_DTYPES)):
        return None
    cdef fx_bags job
    job.table = &table.c
    job.indices, job.index_bytes = address(indices), indices.itemsize
    job.n_indices, job.n_bags = len(indices), len(offsets) - has_last
    job.weights, job.padding, job.mode, job.fresh = NULL, -1, BAG_MODES[mode], True
    if job.n_bags < 1 or table.c.cols < 1:
        return None
    if weights is not None:
        if not is_vector(weights, (FLOAT32,)) or len(weights) != job.n_indices or mode == "max":
            return None
        job.weights = address(weights)
    out = empty((job.n_bags, table.c.cols), FLOAT32)
    job.out = address(out)

    cdef const uint8_t *starts = address(offsets)
    cdef int start_bytes = offsets.itemsize
    cdef bint succeeded
    with nogil:
        succeeded = fx_embedding_bag_by_offsets(job, starts, start_bytes, has_last, threads)
    return out if succeeded else None
