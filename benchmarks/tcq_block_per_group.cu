/* The trellis encoder of spiritbuun/buun-llama-cpp: a block to each group, a thread to each state,
 * and two block barriers to each step. */
#include "tcq_gpu.cuh"

/* A halving tree down to one warp. `mine` is zero beyond the group. */
FX_INLINE float length(float mine, float *room) {
    const int thread = threadIdx.x;
    room[thread] = mine;
    __syncthreads();
    for (int half = STATES / 2; half >= 32; half /= 2) {
        if (thread < half) room[thread] += room[thread + half];
        __syncthreads();
    }
    if (thread < 32) {
        const float sum = sum_over_warp(room[thread]);
        if (thread == 0) room[0] = sqrtf(sum);
    }
    __syncthreads();
    return room[0];
}

extern "C" __global__ void __launch_bounds__(STATES, 1) encode(const float *x, uint8_t *out) {
    __shared__ float y[FX_TCQ_GROUP], costs[2][STATES], survivors[FX_TCQ_SURVIVORS];
    __shared__ uint8_t decisions[FX_TCQ_GROUP * FX_TCQ_SURVIVORS], symbols[FX_TCQ_GROUP];
    __shared__ choice best_of_warp[STATES / 32];
    __shared__ int first_six;
    const int thread = threadIdx.x;
    const bool has_value = thread < FX_TCQ_GROUP;
    uint8_t *block = out + (uint64_t)blockIdx.x * FX_TCQ_BYTES(K);

    const float value = has_value ? x[(uint64_t)blockIdx.x * FX_TCQ_GROUP + thread] : 0.0f;
    const float n = length(value * value, costs[0]), inverse = n > FX_TCQ_TINY ? 1 / n : 0;
    if (has_value) y[thread] = mix_within_warp(value * inverse * signs_a[thread]);
    __syncthreads();
    for (int h = 32; h <= 64; h *= 2) {
        if (thread < 64) {
            const int j = thread / h * 2 * h + thread % h;
            const float a = y[j], b = y[j + h];
            y[j] = a + b, y[j + h] = a - b;
        }
        __syncthreads();
    }
    if (has_value) y[thread] = y[thread] * FX_TCQ_R * signs_b[thread];
    costs[0][thread] = 0;
    __syncthreads();

    for (int t = 0; t < FX_TCQ_GROUP; t++) {
        if (thread < FX_TCQ_SURVIVORS) {
            const choice best = cheapest_of(costs[t % 2] + (thread << K), 1 << K);
            survivors[thread] = best.cost;
            decisions[t * FX_TCQ_SURVIVORS + thread] = (uint8_t)best.index;
        }
        __syncthreads();
        const float error = y[t] - codebook[thread];
        costs[1 - t % 2][thread] = fmaf(error, error, survivors[thread % FX_TCQ_SURVIVORS]);
        __syncthreads();
    }

    const choice of_warp = cheapest_in_warp({costs[0][thread], thread});
    if (thread % 32 == 0) best_of_warp[thread / 32] = of_warp;
    __syncthreads();
    if (thread < 32) {
        const choice best = cheapest_in_warp(best_of_warp[thread % (STATES / 32)]);
        if (thread == 0) first_six = walk_back(best.index, decisions, symbols);
    }
    __syncthreads();

    const float m = length(has_value ? squared_level(symbols, first_six, thread) : 0.0f, costs[0]);
    if (thread < STRING_BYTES) write_byte(block, symbols, first_six, thread);
    if (thread == 0) write_scale(block, n, m);
}
