/* Plans an embedding_bag: shares the bags among threads by work, and picks the kernel. */
#include "job.h"

#include <stdlib.h>

#include "runtime/dispatch.h"
#include "runtime/fault.h"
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
    const int64_t *bounds;
    fx_bag_function *kernel;
    int64_t n_bags, n_chunks;
    bool check_only;
    _Atomic bool failed;
} job;

/* The first bag before which at least this many rows are read or written. */
static int64_t bag_after(const job *j, int64_t n_rows) {
    int64_t low = 0, high = j->n_bags;
    while (low < high) {
        const int64_t middle = low + (high - low) / 2;
        if (j->bounds[middle] + middle < n_rows)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Chunks shrink as the job goes on: each costs a cold start, but threads should finish together. */
static int64_t first_bag_of(const job *j, int64_t chunk) {
    const int64_t n_rows = j->bags->indices.size + j->n_bags, left = j->n_chunks - chunk;
    return bag_after(j, n_rows - n_rows * left / j->n_chunks * left / j->n_chunks);
}

static void run_chunk(void *context, int64_t chunk) {
    job *j = context;
    const int64_t first = first_bag_of(j, chunk), end = first_bag_of(j, chunk + 1);
    if (first < end && !j->failed && !j->kernel(j->bags, j->bounds, first, end, j->check_only))
        j->failed = true;
}

/* A vector that reached far beyond a narrow row would fetch cache lines for nothing. */
static fx_isa isa_for_width(int64_t cols) {
    const fx_isa isa = fx_active_isa();
    return isa == FX_ISA_AVX512 && cols <= 8 ? FX_ISA_AVX2 : isa;
}

static bool pool(const fx_bags *bags, const int64_t *bounds, int64_t n_bags, int threads) {
    const int64_t n_rows = bags->indices.size + n_bags, mean_cols = bags->cols / bags->n_tables;
    const int64_t row_work = mean_cols + ROW_WORK;
    job j = {bags, bounds, fx_pool_bags[isa_for_width(mean_cols)], n_bags, .n_chunks = 1};
    if (threads > 1 && n_rows > SMALLEST_SHARED_JOB / row_work)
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

FX_INLINE void widen(const uint8_t *integers, int64_t n, int n_bytes, int64_t *restrict out) {
    for (int64_t i = 0; i < n; i++) out[i] = fx_integer_at(integers, i, n_bytes);
}

static bool are_in_order(const uint64_t *bounds, int64_t n_bags, uint64_t n_indices) {
    uint64_t signs = 0;
    for (int64_t i = 1; i <= n_bags; i++) signs |= bounds[i] | (bounds[i] - bounds[i - 1]);
    return signs >> 63 == 0 && bounds[0] == 0 && bounds[n_bags] == n_indices;
}

int64_t fx_embedding_bag(const fx_bags *bags, int threads) {
    /* A copy of the offsets, so that no other thread can change them once they are checked. */
    const int64_t n_bags = bags->n_tables * bags->batch;
    int64_t *bounds = malloc((n_bags + 1) * sizeof *bounds);
    if (!bounds) return FX_NO_MEMORY;
    bounds[n_bags] = bags->indices.size;
    FX_WITH_BYTES(bags->offsets, n, widen(bags->offsets.data, bags->offsets.size, n, bounds));
    const bool is_well = are_in_order((const uint64_t *)bounds, n_bags, bags->indices.size) &&
                         pool(bags, bounds, n_bags, threads);
    free(bounds);
    return is_well ? FX_NO_FAULT : 0;
}
