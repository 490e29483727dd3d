cdef extern from "embedding_bag.h" nogil:
    ctypedef enum fx_bag_mode:
        FX_BAG_SUM
        FX_BAG_MEAN
        FX_BAG_MAX

    ctypedef struct fx_column:
        const uint8_t *data
        int64_t stride

    ctypedef struct fx_bags:
        const c.fx_tensor *table
        fx_column scale, bias
        const uint8_t *indices
        int index_bytes
        const uint8_t *weights
        const int64_t *bounds
        int64_t n_indices, n_bags, padding
        fx_bag_mode mode
        uint8_t *out
        bint fresh

    bint fx_embedding_bag(const fx_bags *bags, int threads)


cdef dict BAG_MODES = {"sum": FX_BAG_SUM, "mean": FX_BAG_MEAN, "max": FX_BAG_MAX}


cdef fx_column column_of(array) except *:
    return fx_column(address(array), 0 if array is None else array.strides[0])


def embedding_bag(Tensor table not None, scale, bias, bags, out, bint fresh, int threads):
    """Pools `bags` (_bags.py) into the contiguous float32 `out`. False if their values are bad.

    `scale` and `bias` are None, or for a plain uint8 table a float32 for each row, with any stride.
    """
    cdef fx_bags job
    job.table, job.scale, job.bias = &table.c, column_of(scale), column_of(bias)
    job.indices, job.index_bytes = address(bags.indices), bags.indices.itemsize
    job.n_indices, job.weights = bags.indices.size, address(bags.weights)
    job.bounds, job.n_bags = <const int64_t *>address(bags.bounds), len(bags.bounds) - 1
    job.padding, job.mode = bags.padding, BAG_MODES[bags.mode]
    job.out, job.fresh = address(out), fresh
    cdef bint succeeded
    with nogil:
        succeeded = fx_embedding_bag(&job, threads)
    return succeeded
