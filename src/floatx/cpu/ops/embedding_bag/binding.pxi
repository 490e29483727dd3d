cdef extern from "ops/embedding_bag/job.h" nogil:
    ctypedef enum fx_bag_mode:
        FX_BAG_SUM
        FX_BAG_MEAN
        FX_BAG_MAX

    ctypedef struct fx_integers:
        const uint8_t *data
        int64_t size
        int bytes

    ctypedef struct fx_table:
        const fx_tensor *matrix
        fx_integers remap
        int64_t column

    ctypedef struct fx_bags:
        const fx_table *tables
        int64_t n_tables, batch, padding, cols
        fx_integers indices, offsets
        const uint8_t *weights
        fx_bag_mode mode
        uint8_t *out
        bint fresh

    int64_t fx_embedding_bag(const fx_bags *bags, int threads)


cdef dict BAG_MODES = {"sum": FX_BAG_SUM, "mean": FX_BAG_MEAN, "max": FX_BAG_MAX}


cdef fx_integers integers_of(array) except *:
    if array is None:
        return fx_integers(NULL, 0, 0)
    return fx_integers(address(array), array.size, array.itemsize)


cdef class Tables:
    cdef fx_table *c
    cdef int64_t n_tables, cols
    cdef tuple owners  # of all that `c` points to

    def __cinit__(self, tuple matrices not None, tuple remap not None):
        self.owners, self.n_tables = (matrices, remap), len(matrices)
        self.c = <fx_table *>PyMem_Malloc(self.n_tables * sizeof(fx_table))
        if not self.c:
            raise MemoryError
        cdef Tensor matrix
        for t in range(self.n_tables):
            matrix = matrices[t]
            self.c[t] = fx_table(&matrix.c, integers_of(remap[t]), self.cols)
            self.cols += matrix.c.cols

    def __dealloc__(self):
        PyMem_Free(self.c)


def embedding_bag(Tables tables not None, bags, out, bint fresh, bint check, int threads):
    cdef fx_bags job
    job.tables, job.n_tables, job.cols = tables.c, tables.n_tables, tables.cols
    job.indices, job.offsets = integers_of(bags.indices), integers_of(bags.offsets)
    job.weights, job.padding, job.mode = address(bags.weights), bags.padding, BAG_MODES[bags.mode]
    job.out, job.batch, job.fresh = address(out), len(out), fresh
    cdef int64_t fault
    with nogil:
        fault = fx_embedding_bag(&job, threads)
    raise_if_fault(fault)
