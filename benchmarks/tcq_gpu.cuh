/* What the two published GPU encoders of the trellis formats have in common. They are written from
 * their descriptions, to be raced, and use ordinary floats. FX_K is the number of bits. */
#include "floatx/formats/trellis.h"
#include "lanes/ptx.cuh"

enum { K = FX_K, STATES = FX_TCQ_STATES(K), STRING_BITS = 6 + FX_TCQ_GROUP * K };
enum { STRING_BYTES = FX_CEIL_DIV(STRING_BITS, 8), LEADING_SYMBOLS = 6 / K };

__constant__ float codebook[STATES];
__constant__ float signs_a[FX_TCQ_GROUP];
__constant__ float signs_b[FX_TCQ_GROUP];

template <typename T> FX_INLINE T exchange(T x, int bits) {
    return __shfl_xor_sync(0xFFFFFFFF, x, bits);
}

FX_INLINE float sum_over_warp(float x) {
    FX_UNROLL
    for (int bits = 16; bits; bits /= 2) x += exchange(x, bits);
    return x;
}

/* Passes 1 to 16 of the rotation. */
FX_INLINE float mix_within_warp(float x) {
    FX_UNROLL
    for (int bit = 1; bit < 32; bit *= 2) {
        const float other = exchange(x, bit);
        x = threadIdx.x & bit ? other - x : x + other;
    }
    return x;
}

struct choice {
    float cost;
    int index;
};

FX_INLINE choice cheapest_of(const float *costs, int n) {
    choice best = {costs[0], 0};
    FX_UNROLL
    for (int i = 1; i < n; i++)
        if (costs[i] < best.cost) best = {costs[i], i};
    return best;
}

FX_INLINE choice cheapest_in_warp(choice mine) {
    FX_UNROLL
    for (int bits = 16; bits; bits /= 2) {
        const choice other = {exchange(mine.cost, bits), exchange(mine.index, bits)};
        if (other.cost < mine.cost || (other.cost == mine.cost && other.index < mine.index))
            mine = other;
    }
    return mine;
}

/* Writes each step's K new bits, and returns the string's first six. */
FX_INLINE int walk_back(int state, const uint8_t *decisions, uint8_t *symbols) {
    for (int t = FX_TCQ_GROUP - 1; t > 0; t--) {
        const int survivor = state % FX_TCQ_SURVIVORS;
        symbols[t] = (uint8_t)(state / FX_TCQ_SURVIVORS);
        state = survivor << K | decisions[t * FX_TCQ_SURVIVORS + survivor];
    }
    symbols[0] = (uint8_t)(state / FX_TCQ_SURVIVORS);
    return state % FX_TCQ_SURVIVORS;
}

/* Bits Ki to Ki + K - 1 of the string. */
FX_INLINE int symbol_at(const uint8_t *symbols, int first_six, int i) {
    return i < LEADING_SYMBOLS ? first_six >> K * i & ((1 << K) - 1) : symbols[i - LEADING_SYMBOLS];
}

FX_INLINE float squared_level(const uint8_t *symbols, int first_six, int t) {
    int state = 0;
    FX_UNROLL
    for (int i = 0; i <= LEADING_SYMBOLS; i++)
        state |= symbol_at(symbols, first_six, t + i) << K * i;
    return codebook[state] * codebook[state];
}

FX_INLINE void write_byte(uint8_t *block, const uint8_t *symbols, int first_six, int i) {
    int byte = 0;
    for (int j = 8 * i; j < FX_MIN(8 * i + 8, STRING_BITS); j++)
        byte |= (symbol_at(symbols, first_six, j / K) >> j % K & 1) << j % 8;
    block[FX_TCQ_STRING + i] = (uint8_t)byte;
}

FX_INLINE void write_scale(uint8_t *block, float n, float m) {
    *(uint16_t *)block = ptx::to_f16(m > FX_TCQ_TINY ? n / m : n);
}
