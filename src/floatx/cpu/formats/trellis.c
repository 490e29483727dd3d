/* Tile functions of the trellis formats. */
#include "tiles/short_cut.h"
#include "trellis.h"

FX_INLINE const uint8_t *next_blocks(const fx_reader *reader, int k) {
    const uint8_t *block = reader->row + (uint64_t)reader->col / FX_TCQ_GROUP * FX_TCQ_BYTES(k);
    fx_prefetch(reader, block, FX_TILE / FX_TCQ_GROUP * FX_TCQ_BYTES(k));
    return block;
}

FX_INLINE void decode_group(const uint8_t *block, int k, const double *pairs, float *out) {
    vf32 v[GROUP_VECTORS];
    FX_UNROLL
    for (int t = 0; t < FX_TCQ_GROUP; t += 16)
        load_levels(block, k, pairs, 0, t, 16, v + t / FX_LANES);
    const float d = first_lane(load_f16(block));
    FX_UNROLL
    for (int i = 0; i < GROUP_VECTORS; i++) v[i] *= d;
    unrotate(v);
    store_group(out, v);
}

/* Leaves the rotation within each run (trellis.h). It takes 16 values of every run at a time. */
FX_INLINE void decode_runs(const uint8_t *block, int k, const double *pairs, int run, float *out) {
    const int n_runs = FX_TCQ_GROUP / run;
    const vf32 d = splat(first_lane(load_f16(block)));
    FX_UNROLL
    for (int t = 0; t < run; t += 16) {
        vf32 levels[4][16 / FX_LANES];
        FX_UNROLL
        for (int j = 0; j < n_runs; j++)
            load_levels(block, k, pairs, 0, j * run + t, 16, levels[j]);
        FX_UNROLL
        for (int i = 0; i < 16 / FX_LANES; i++) {
            vf32 v[4];
            FX_UNROLL
            for (int j = 0; j < n_runs; j++) {
                const int vector = (j * run + t) / FX_LANES + i;
                v[j] = levels[j][i] * with_signs_of_run(d, run, vector);
            }
            mix_vectors(v, n_runs, n_runs);
            FX_UNROLL
            for (int j = 0; j < n_runs; j++) store_f32(out + j * run + t + i * FX_LANES, v[j]);
        }
    }
}

#if FX_LANES == 16
/* Vector i of b * z, which is what H takes. */
FX_INLINE vf32 load_signed(const uint8_t *block, int k, const double *pairs, vf32 d, int i) {
    vf32 levels;
    load_levels(block, k, pairs, 0, i * FX_LANES, 16, &levels);
    return levels * with_signs(d, fx_tcq_signs_b, i);
}

/* Look-ups keep the integer units busy and the rotation the vector units, but each is too long for
 * a CPU to overlap with the other unaided. With registers for two groups, the second one's look-ups
 * go between the first one's passes. PIN holds the compiler to that order. */
#define PIN(vector) __asm__ volatile("" : "+v"(vector))

FX_INLINE void decode_two_groups(const uint8_t *block, int k, const double *pairs, fx_sink *sink) {
    const uint8_t *next = block + FX_TCQ_BYTES(k);
    const vf32 d = splat_f16(block), next_d = splat_f16(next);
    vf32 first[GROUP_VECTORS], second[GROUP_VECTORS];
    FX_UNROLL
    for (int i = 0; i < GROUP_VECTORS; i++) first[i] = load_signed(block, k, pairs, d, i);
    FX_UNROLL
    for (int step = 0; step < 4 * GROUP_VECTORS; step++) {
        const int pass = step / GROUP_VECTORS, i = step % GROUP_VECTORS;
        first[i] = butterfly(first[i], 1 << pass);
        PIN(first[i]);
        if (step % 4) continue;
        second[step / 4] = load_signed(next, k, pairs, next_d, step / 4);
        PIN(second[step / 4]);
    }
    finish_hadamard(first, FX_TCQ_GROUP, fx_tcq_signs_a);
    FX_UNROLL
    for (int i = 0; i < GROUP_VECTORS; i++) fx_emit(sink, i * FX_LANES, first[i]);
    FX_UNROLL
    for (int step = 0; step < 4 * GROUP_VECTORS; step++) {
        const int pass = step / GROUP_VECTORS, i = step % GROUP_VECTORS;
        second[i] = butterfly(second[i], 1 << pass);
        PIN(second[i]);
    }
    finish_hadamard(second, FX_TCQ_GROUP, fx_tcq_signs_a);
    FX_UNROLL
    for (int i = 0; i < GROUP_VECTORS; i++) fx_emit(sink, FX_TCQ_GROUP + i * FX_LANES, second[i]);
}

FX_INLINE void stream_tiles(fx_reader *reader, fx_writer *writer, int64_t n_tiles, int k) {
    if (!fx_can_lend_stream(writer) || reader->rotated_run) return;
    fx_sink sink = fx_lend_stream(writer);
    for (; n_tiles; n_tiles--, sink.out += FX_TILE, reader->col += FX_TILE)
        decode_two_groups(next_blocks(reader, k), k, reader->tensor->side[FX_TCQ_PAIRS], &sink);
    fx_return_stream(writer, &sink);
}

void FX_KERNEL(fx_stream_tcq3)(fx_reader *reader, fx_writer *writer, int64_t n_tiles,
                               void *context) {
    (void)context, stream_tiles(reader, writer, n_tiles, 3);
}

void FX_KERNEL(fx_stream_tcq2)(fx_reader *reader, fx_writer *writer, int64_t n_tiles,
                               void *context) {
    (void)context, stream_tiles(reader, writer, n_tiles, 2);
}
#endif

FX_INLINE void decode_groups(fx_reader *reader, int n, float *out, int k) {
    const double *pairs = reader->tensor->side[FX_TCQ_PAIRS];
    const int run = reader->rotated_run;
    const uint8_t *block = next_blocks(reader, k);

#if FX_LANES == 16
    if (n == 2 * FX_TCQ_GROUP && !run) {
        fx_sink sink = fx_tile_sink(out);
        decode_two_groups(block, k, pairs, &sink);
        return;
    }
#endif
    for (const float *end = out + n; out < end; out += FX_TCQ_GROUP, block += FX_TCQ_BYTES(k)) {
        switch (run) {
        case FX_TCQ_GROUP: decode_runs(block, k, pairs, FX_TCQ_GROUP, out); break;
        case 64: decode_runs(block, k, pairs, 64, out); break;
        case 32: decode_runs(block, k, pairs, 32, out); break;
        default: decode_group(block, k, pairs, out);
        }
    }
}

void FX_KERNEL(fx_decode_tcq3)(fx_reader *reader, int n, float *out) {
    decode_groups(reader, n, out, 3);
}

void FX_KERNEL(fx_decode_tcq2)(fx_reader *reader, int n, float *out) {
    decode_groups(reader, n, out, 2);
}
