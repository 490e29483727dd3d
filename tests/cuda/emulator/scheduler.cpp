/* Each thread of a block is a fiber, and runs alone for as long as it may: up to its next barrier.
 * That is the widest skew that CUDA allows, so a missing barrier shows as stale data.
 *
 * This file is compiled without sanitizers, which would take a switch of stacks for an error. */
#include "scheduler.hpp"

#include <cstdio>
#include <cstdlib>
#include <ucontext.h>

dim3 threadIdx, blockIdx;

namespace emulator {
namespace {

struct fiber {
    void *resume[5];
    barrier waits_at; /* none, once it has left the kernel */
    unsigned n_shuffles;
};

fiber home, fibers[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][1 << 18];
unsigned n_started;
void (*kernel)(void **);
void **kernel_arguments;

/* Far quicker than swapcontext, which makes a system call. */
[[gnu::noinline]] void jump(fiber &to) { __builtin_longjmp(to.resume, 1); }
[[gnu::noinline]] void transfer(fiber &from, fiber &to) {
    if (!__builtin_setjmp(from.resume)) jump(to);
}

void serve() {
    for (;;) {
        wait_at(barrier::none);
        kernel(kernel_arguments);
    }
}

[[gnu::noinline]] void start(unsigned thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = sizeof stacks[thread];
    makecontext(&context, serve, 0);
    threadIdx.x = thread;
    if (!__builtin_setjmp(home.resume)) setcontext(&context);
}

/* The barrier at which `n` threads all wait. */
barrier agreed(unsigned first, unsigned n) {
    for (unsigned thread = first; thread < first + n; thread++)
        if (fibers[thread].waits_at != fibers[first].waits_at) {
            fprintf(stderr, "threads %u and %u of block %u part at a barrier\n", first, thread,
                    blockIdx.x);
            abort();
        }
    return fibers[first].waits_at;
}

/* Odd warps run their lanes backwards, so that a race shows whichever lane should come first. */
void run_warp(unsigned first) {
    const unsigned flip = first / WARP % 2 * (WARP - 1);
    barrier reached;
    do {
        for (unsigned lane = 0; lane < WARP; lane++) {
            threadIdx.x = first + (lane ^ flip);
            transfer(home, fibers[threadIdx.x]);
        }
        reached = agreed(first, WARP);
    } while (reached == barrier::syncwarp || reached == barrier::shuffle);
}

} // namespace

void run_grid(unsigned n_blocks, unsigned n_threads, void (*thread)(void **), void **arguments) {
    kernel = thread, kernel_arguments = arguments;
    while (n_started < n_threads) start(n_started++);
    /* From the last block down, as no kernel may count on their order. */
    for (blockIdx.x = n_blocks; blockIdx.x--;) do {
            for (unsigned first = 0; first < n_threads; first += WARP) run_warp(first);
        } while (agreed(0, n_threads) == barrier::syncthreads);
}

void wait_at(barrier kind) {
    fiber &me = fibers[threadIdx.x];
    me.waits_at = kind;
    transfer(me, home);
}

/* With two buffers in turn, a lane can offer again before the others have read. */
const unsigned long long *gather_from_warp(unsigned long long offer) {
    static unsigned long long offers[2][MOST_THREADS];
    unsigned long long *buffer = offers[fibers[threadIdx.x].n_shuffles++ % 2];
    buffer[threadIdx.x] = offer;
    wait_at(barrier::shuffle);
    return buffer + threadIdx.x / WARP * WARP;
}

} // namespace emulator
