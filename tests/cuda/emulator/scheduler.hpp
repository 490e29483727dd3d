/* Runs a grid of CUDA threads on one CPU thread. */
#pragma once

struct dim3 {
    unsigned x;
};
extern dim3 threadIdx, blockIdx;

namespace emulator {

constexpr unsigned WARP = 32, MOST_THREADS = 512;

enum class barrier { none, syncwarp, shuffle, syncthreads };

void run_grid(unsigned n_blocks, unsigned n_threads, void (*thread)(void **), void **arguments);

/* Returns once the whole warp, or for syncthreads the block, has come to such a barrier. */
void wait_at(barrier kind);

/* What each lane of this warp has offered. */
const unsigned long long *gather_from_warp(unsigned long long offer);

} // namespace emulator
