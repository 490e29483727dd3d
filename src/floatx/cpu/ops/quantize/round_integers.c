/* Rounds values to packed integers (formats/packed_int.h), whose scales are given. */
#include "source.h"

#include "floatx/formats/packed_int.h"

/* Gives each value of the tile the number of its group. */
static void spread(fx_operand numbers, const fx_source *s, float *out) {
    const fx_tensor *target = s->job->target;
    int64_t index = fx_group_index(&target->packing, s->row, s->col / target->run);
    int64_t left = target->run - s->col % target->run;
    for (int first = 0; first < s->n; left = target->run) {
        const int n = (int)FX_MIN(left, s->n - first);
        const vf32 number = splat(fx_number_at(numbers, index++));
        FOR_VECTORS(i, n) store_f32(out + first + i, number);
        first += n;
    }
}

/* A byte for each value. Under a scale of zero, every level is as near as any other. */
static void round_tile(const fx_source *s, const float *scale, const float *bias, uint8_t *codes) {
    const fx_packing *p = &s->job->target->packing;
    const float lowest = (float)-p->zero, highest = lowest + (float)((1 << p->bits) - 1);
    const fx_format through = s->job->quotient_format;
    FOR_VECTORS(i, s->n) {
        vf32 level = (load_f32(s->values + 4 * i) - load_f32(bias + i)) / load_f32(scale + i);
        level = clamp(choose(is_nan(level), splat(0), level), lowest, highest);
        store_u8(codes + i, (vu32)(round_to_i32(round_to_dtype(level, through)) + p->zero));
    }
}

/* Eight codes make `bits` bytes. They close up by twos and by fours in their lanes, and then two
 * lanes join. n is a multiple of 8, and `out` needs room for 8 bytes more. */
static void pack(const uint8_t *codes, int n, int bits, uint8_t *out) {
    uint32_t fours[FX_TILE / 4];
    FOR_VECTORS(i, n / 4) {
        const vu32 ones = load_u32(codes + 4 * i);
        const vu32 twos = (ones & 0x00FF00FF) | (ones >> 8 & 0x00FF00FF) << bits;
        store_u32(fours + i, (twos & 0xFFFF) | twos >> 16 << 2 * bits);
    }
    for (int i = 0; i < n / 8; i++) {
        const uint64_t eight = fours[2 * i] | (uint64_t)fours[2 * i + 1] << 4 * bits;
        memcpy(out + i * bits, &eight, 8);
    }
}

void FX_KERNEL(fx_round_integers_chunk)(void *context, int64_t chunk) {
    const fx_encode_job *job = context;
    const fx_tensor *target = job->target;
    const int bits = target->packing.bits;
    float scale[FX_TILE + FX_LANES] = {0}, bias[FX_TILE + FX_LANES] = {0};
    uint8_t codes[FX_TILE] = {0}, stream[FX_TILE + 8];

    fx_source source;
    for (fx_open_source(&source, job, chunk); fx_next_values(&source);) {
        if (!fx_require_finite(&source)) return;
        spread(target->scale, &source, scale);
        if (target->bias.data) spread(target->bias, &source, bias);
        round_tile(&source, scale, bias, codes);

        const int padded = FX_CEIL_DIV(source.n, 32) * 32;
        memset(codes + source.n, 0, (size_t)(padded - source.n));
        pack(codes, padded, bits, stream);
        const int64_t word = source.row * target->packing.codes.line_step + source.col * bits / 32;
        memcpy((uint8_t *)target->data + 4 * word, stream, 4 * fx_stream_words(source.n, bits));
    }
}
