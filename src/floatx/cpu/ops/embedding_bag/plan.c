/* Plans an embedding_bag: shares the bags among threads by work, and picks the kernel. */
#include "job.h"

#include <stdlib.h>

#include "runtime/dispatch.h"
#include "runtime/pool.h"

FX_DISPATCH(fx_bag_function, fx_pool_bags);

/* Work is counted in values, a row that is read or written costing ROW_WORK more than its own. */
enum {
    ROW_WORK = 64,
    SMALLEST_SHARED_JOB = 1 << 20,
    SMALLEST_MEAN_CHUNK = 1 << 18,
    CHUNKS_PER_THREAD = 6,
};

typedef struct {
    const fx_bags *bags;
    fx_bag_function *kernel;
    int64_t n_chunks;
    bool check_only;
    _Atomic bool failed;
} job;

/* The first bag before which at least this many rows are read or written. */
static int64_t bag_after(const fx_bags *bags, int64_t n_rows) {
    int64_t low = 0, high = bags->n_bags;
    while (low < high) {
        const int64_t middle = low + (high - low) / 2;
        if (bags->bounds[middle] + middle < n_rows)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Chunks shrink as the job goes on: each costs a cold start, but threads should finish together. */
static int64_t first_bag_of(const job *j, int64_t chunk) {
    const int64_t n_rows = j->bags->n_indices + j->bags->n_bags, left = j->n_chunks - chunk;
    return bag_after(j->bags, n_rows - n_rows * left / j->n_chunks * left / j->n_chunks);
}

static void run_chunk(void *context, int64_t chunk) {
    job *j = context;
    const int64_t first = first_bag_of(j, chunk), end = first_bag_of(j, chunk + 1);
    if (first < end && !j->failed && !j->kernel(j->bags, first, end, j->check_only))
        j->failed = true;
}

/* A vector that reached far beyond a narrow row would fetch cache lines for nothing. */
static fx_isa isa_for_width(int64_t cols) {
    const fx_isa isa = fx_active_isa();
    return isa == FX_ISA_AVX512 && cols <= 8 ? FX_ISA_AVX2 : isa;
}

static bool bounds_are_in_order(const fx_bags *bags) {
    const uint64_t *bounds = (const uint64_t *)bags->bounds;
    uint64_t signs = 0;
    for (int64_t i = 1; i <= bags->n_bags; i++) signs |= bounds[i] | (bounds[i] - bounds[i - 1]);
    return signs >> 63 == 0 && bounds[0] == 0 && bags->bounds[bags->n_bags] == bags->n_indices;
}

bool fx_embedding_bag(const fx_bags *bags, int threads) {
    if (!bounds_are_in_order(bags)) return false;
    const int64_t n_rows = bags->n_indices + bags->n_bags;
    const int64_t row_work = bags->table->cols + ROW_WORK;
    if (!n_rows) return true;
    job j = {.bags = bags, .kernel = fx_pool_bags[isa_for_width(bags->table->cols)], .n_chunks = 1};
    if (threads > 1 && n_rows >= SMALLEST_SHARED_JOB / row_work)
        j.n_chunks = FX_MIN((int64_t)threads * CHUNKS_PER_THREAD,
                            FX_CEIL_DIV(n_rows, FX_CEIL_DIV(SMALLEST_MEAN_CHUNK, row_work)));

    if (!bags->fresh) {
        j.check_only = true;
        fx_parallel_for(run_chunk, &j, j.n_chunks, threads);
        j.check_only = false;
    }
    if (!j.failed) fx_parallel_for(run_chunk, &j, j.n_chunks, threads);
    return !j.failed;
}

bool fx_embedding_bag_by_offsets(fx_bags bags, const uint8_t *offsets, int offset_bytes,
                                 bool has_last, int threads) {
    /* A copy, so that no other thread can change them once they are checked. */
    int64_t *bounds = malloc((bags.n_bags + 1) * sizeof *bounds);
    if (!bounds) return false;
    bounds[bags.n_bags] = bags.n_indices;
    for (int64_t i = 0; i < bags.n_bags + has_last; i++)
        bounds[i] = fx_integer_at(offsets, i, offset_bytes);
    bags.bounds = bounds;
    const bool succeeded = fx_embedding_bag(&bags, threads);
    free(bounds);
    return succeeded;
}
