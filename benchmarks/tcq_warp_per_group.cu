/* The trellis encoder of the opencoti series' warp patch: a warp to each group, consecutive states
 * in each lane's registers, and 8 KB of decisions for each group in global memory. */
#include "tcq_gpu.cuh"

enum { WARPS = 8, MINE = STATES / 32 };

#define FOR_MY_VALUES(j, i) \
    FX_UNROLL               \
    for (int j = 0, i = lane; j < 4; j++, i += 32)

struct warp_room {
    float y[FX_TCQ_GROUP], survivors[FX_TCQ_SURVIVORS];
    int first_six;
};

extern "C" __global__ void __launch_bounds__(WARPS * 32, 3)
    encode(const float *x, uint8_t *out, uint64_t n_groups, uint8_t *scratch) {
    __shared__ warp_room rooms[WARPS];
    warp_room &room = rooms[threadIdx.x / 32];
    const uint64_t group = (uint64_t)blockIdx.x * WARPS + threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    if (group >= n_groups) return;
    uint8_t *decisions = scratch + group * FX_TCQ_GROUP * FX_TCQ_SURVIVORS;
    uint8_t *block = out + group * FX_TCQ_BYTES(K), *symbols = (uint8_t *)room.y;

    float v[4], squares = 0;
    FOR_MY_VALUES(j, i) v[j] = x[group * FX_TCQ_GROUP + i], squares += v[j] * v[j];
    const float n = sqrtf(sum_over_warp(squares)), inverse = n > FX_TCQ_TINY ? 1 / n : 0;
    FOR_MY_VALUES(j, i) v[j] = mix_within_warp(v[j] * inverse * signs_a[i]);
    const float a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
    v[0] = a + c, v[1] = b + d, v[2] = a - c, v[3] = b - d;
    FOR_MY_VALUES(j, i) room.y[i] = v[j] * FX_TCQ_R * signs_b[i];

    float costs[MINE] = {};
    for (int t = 0; t < FX_TCQ_GROUP; t++) {
        FX_UNROLL
        for (int half = 0; half < 2; half++) {
            const choice best = cheapest_of(costs + (half << K), 1 << K);
            room.survivors[2 * lane + half] = best.cost;
            decisions[t * FX_TCQ_SURVIVORS + 2 * lane + half] = (uint8_t)best.index;
        }
        __syncwarp();
        FX_UNROLL
        for (int i = 0; i < MINE; i++) {
            const int state = MINE * lane + i;
            const float error = room.y[t] - codebook[state];
            costs[i] = fmaf(error, error, room.survivors[state % FX_TCQ_SURVIVORS]);
        }
        __syncwarp();
    }

    const choice of_lane = cheapest_of(costs, MINE);
    const choice best = cheapest_in_warp({of_lane.cost, MINE * lane + of_lane.index});
    if (lane == 0) room.first_six = walk_back(best.index, decisions, symbols);
    __syncwarp();

    squares = 0;
    FOR_MY_VALUES(j, i) squares += squared_level(symbols, room.first_six, i);
    const float m = sqrtf(sum_over_warp(squares));
    for (int i = lane; i < STRING_BYTES; i += 32) write_byte(block, symbols, room.first_six, i);
    if (lane == 0) write_scale(block, n, m);
}
