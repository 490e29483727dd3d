/* The trellis search alone, in plain C shaped to auto-vectorise: K is a constant, and costs and
 * minima have their own loops. Costs are not negative, so they are compared as integers, without
 * which GCC 12 leaves the minima scalar. It neither normalises, rotates nor packs. */
#include <stdint.h>

enum { BRANCHES = 1 << K, STATES = 64 << K };

static void search_group(const float *restrict y, const float *restrict levels,
                         uint16_t *restrict states) {
    _Alignas(64) union {
        float value[STATES];
        int32_t order[STATES];
    } survivors = {0}, costs;
    _Alignas(64) uint8_t decisions[128][64];
    for (int t = 0; t < 128; t++) {
        for (int first = 0; first < STATES; first += 64)
            for (int g = 0; g < 64; g++) {
                const float error = y[t] - levels[first + g];
                costs.value[first + g] = survivors.value[g] + error * error;
            }
        for (int h = 0; h < 64; h++) {
            int32_t least = costs.order[h * BRANCHES], best = 0;
            for (int p = 1; p < BRANCHES; p++) {
                const int32_t cost = costs.order[h * BRANCHES + p];
                best = cost < least ? p : best;
                least = cost < least ? cost : least;
            }
            survivors.order[h] = least, decisions[t][h] = (uint8_t)best;
        }
    }
    int h = 0;
    for (int g = 1; g < 64; g++)
        if (survivors.value[g] < survivors.value[h]) h = g;
    for (int t = 127; t >= 0; t--) {
        states[t] = (uint16_t)(h * BRANCHES + decisions[t][h]);
        h = states[t] % 64;
    }
}

void search(const float *y, const float *levels, uint16_t *states, int n_groups) {
    for (int i = 0; i < n_groups; i++) search_group(y + 128 * i, levels, states + 128 * i);
}
