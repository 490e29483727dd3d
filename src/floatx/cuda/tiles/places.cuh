/* The rows that a verb's indices name, and so where each row that an encoder makes is to go.
 *
 * A checked set_rows must write nothing if anything is wrong. So its kernel runs twice: first as a
 * trial, which only looks for faults, and then in earnest, unless that has found one. */
#ifndef FLOATX_CUDA_PLACES_CUH
#define FLOATX_CUDA_PLACES_CUH

#include "lanes/warp.cuh"

enum { FX_ONLY_PASS, FX_TRIAL, FX_AFTER_TRIAL }; /* as in places.py */

/* Each head has n indices into its own `height` rows. */
struct fx_places {
    const void *indices;    /* or null, and row r goes to row r */
    const uint64_t *claims; /* for each row, its last mention; or null, to search the indices */
    uint64_t *fault;
    uint64_t index_bytes, n, head_step, height, pass;
};

/* Of mention number r, over all heads. -1 if its index is out of range, which is a fault. */
FX_INLINE int64_t fx_named_row(const fx_places &p, uint64_t r) {
    const uint64_t head = r / p.n;
    const uint64_t index = load_integer(p.indices, head * p.head_step + r % p.n, p.index_bytes);
    if (index < p.height) return head * p.height + index;
    fx_report_fault(p.fault, 0);
    return -1;
}

FX_INLINE bool is_last_mention(const fx_places &p, uint64_t r, uint64_t row) {
    if (p.claims) return p.claims[row] == r;
    const uint64_t first = r / p.n * p.head_step, mine = first + r % p.n;
    const int64_t index = load_integer(p.indices, mine, p.index_bytes);
    bool is_last = true;
    for (uint64_t later = mine + 1; later < first + p.n; later++)
        is_last &= load_integer(p.indices, later, p.index_bytes) != index;
    return is_last;
}

struct fx_destination {
    uint64_t row; /* one that exists, in any case */
    bool is_written;
};

FX_INLINE fx_destination fx_destination_of(const fx_places &p, uint64_t r) {
    if (!p.indices) return {r, true};
    const int64_t row = fx_named_row(p, r);
    if (row < 0) return {0, false};
    const bool may_write = p.pass == FX_ONLY_PASS || (p.pass == FX_AFTER_TRIAL && !~*p.fault);
    return {(uint64_t)row, may_write && is_last_mention(p, r, row)};
}

#endif
