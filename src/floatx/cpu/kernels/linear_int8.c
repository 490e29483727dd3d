/* Products of GGUF weights with 8-bit activations.
 *
 * Over a group of 16 weights scale * (level + lift) + offset, and activations x_scale * code,
 *
 *     sum = scale * x_scale * dot(levels, codes) + (scale * lift + offset) * sum of activations
 *
 * so lifts and offsets cost one multiply-add for each FX_LANES groups. */
#include "gguf.h"
#include "linear.h"
#include "simd/dot.h"

/* FX_LANES groups, whose levels fill four vectors. */
typedef struct {
    fx_unpacked groups;
    vu32 levels[4];
} slab;

/* Two chains, to hide the latency of the additions. */
typedef struct {
    vf32 chain[2];
} sums;

/* -128 is the one byte that is negative both before and after negation. */
FX_INLINE vu32 without_minus_zero(vu32 levels) {
    return levels ^ (levels & negate_bytes(levels) & 0x80808080);
}

FX_INLINE void add_slab(sums *s, const slab *w, const fx_int8_tile *x, int group) {
    const fx_unpacked u = w->groups;
    const vf32 scale = u.scale * load_f32(x->scale + group);
    vf32 partial[2] = {s->chain[0], s->chain[1]};
    FX_UNROLL
    for (int j = 0; j < 4; j++) {
        const int quad = 4 * group + j * FX_LANES;
        vu32 levels = w->levels[j];
        if (u.curve == FX_INTEGER_OR_MINUS_ZERO) levels = without_minus_zero(levels);
        const vi32 dots = dot_quads(levels, u.is_signed, load_u32(x->codes + 4 * quad),
                                    load_u32(x->excess + quad));
        const vf32 quad_scale = permute(scale, (j * FX_LANES + lane_numbers()) / 4);
        partial[j % 2] = multiply_add(to_f32(dots), quad_scale, partial[j % 2]);
    }
    if (u.has_lift)
        partial[0] = multiply_add(u.scale * u.lift, load_f32(x->sum + group), partial[0]);
    if (u.has_offset) partial[1] = multiply_add(u.offset, load_f32(x->sum + group), partial[1]);
    s->chain[0] = partial[0], s->chain[1] = partial[1];
}

FX_INLINE float total(sums s) { return sum_of_lanes(s.chain[0] + s.chain[1]); }

FX_INLINE void prefetch_ahead(const uint8_t *span, int span_bytes) {
    for (int i = 0; i < span_bytes; i += 64)
        __builtin_prefetch((const void *)((uintptr_t)span + 2048 + i));
}

/* For one row of x, the weights never leave the registers. */
FX_INLINE float dot_row(const uint8_t *row, int64_t cols, const fx_int8_tile *x,
                        fx_gguf_format format) {
    sums s = {0};
    const uint8_t *next = row + format.prefix_bytes;
    for (; cols > 0; cols -= FX_SPAN, next += fx_span_bytes(format), x++) {
        prefetch_ahead(next, fx_span_bytes(format));
        fx_padded_span room;
        const uint8_t *span = fx_whole_span(format, next, (int)FX_MIN(cols, FX_SPAN), &room);
        FX_UNROLL_VECTORS
        for (int g = 0; g < FX_GROUPS; g += FX_LANES) {
            slab w = {.groups = fx_scales_at(format, row, span, 16 * g)};
            FX_UNROLL
            for (int j = 0; j < 4; j++)
                w.levels[j] = fx_levels_at(format, row, span, 16 * g + 4 * j * FX_LANES);
            add_slab(&s, &w, x, g);
        }
    }
    return total(s);
}

/* For several rows of x, a span is unpacked once, and then all formats look much alike. */
FX_INLINE void add_span(sums *s, int n_x_rows, const fx_unpacked_span *span, bool is_signed,
                        const fx_int8_tile *x, int64_t x_stride) {
    for (int g = 0; g < FX_GROUPS; g += FX_LANES) {
        const vf32 scale = load_f32(span->scale + g);
        slab w = {.groups =
                      with_offset(signed_levels(scale, splat_u32(0)),
                                  scale * load_f32(span->lift + g) + load_f32(span->offset + g))};
        w.groups.is_signed = is_signed;
        for (int j = 0; j < 4; j++)
            w.levels[j] = load_u32(span->levels + 16 * g + 4 * j * FX_LANES);
        for (int m = 0; m < n_x_rows; m++) add_slab(&s[m], &w, x + m * x_stride, g);
    }
}

static void dot_batch(const fx_linear_job *job, const uint8_t *row, float *out,
                      fx_unpack_function *unpack, bool is_signed, fx_curve curve) {
    const fx_format_info *format = &fx_formats[job->weights->format];
    const int span_bytes = FX_SPAN / format->block_values * format->block_bytes;
    sums s[FX_LINEAR_BATCH];
    memset(s, 0, job->n_x_rows * sizeof *s);
    fx_unpacked_span span = {0};
    for (int64_t t = 0; t < job->tiles_per_row; t++) {
        const uint8_t *blocks = row + format->row_extra_bytes + t * span_bytes;
        const fx_int8_tile *x = (const fx_int8_tile *)job->tiles + t;
        prefetch_ahead(blocks, span_bytes);
        unpack(row, blocks, (int)FX_MIN(job->weights->cols - t * FX_SPAN, FX_SPAN), &span);
        if (curve == FX_INTEGER_OR_MINUS_ZERO)
            for (int i = 0; i < FX_SPAN; i += 4 * FX_LANES)
                store_u32(span.levels + i, without_minus_zero(load_u32(span.levels + i)));
        if (is_signed)
            add_span(s, job->n_x_rows, &span, true, x, job->tiles_per_row);
        else
            add_span(s, job->n_x_rows, &span, false, x, job->tiles_per_row);
    }
    for (int m = 0; m < job->n_x_rows; m++) out[m * job->weights->rows] = total(s[m]);
}

FX_INLINE void dot_rows(const fx_linear_job *job, int64_t first, int64_t end, fx_gguf_format format,
                        fx_unpack_function *unpack) {
    for (int64_t number = first; number < end; number++) {
        const uint8_t *row = fx_locate_row(job->weights, number).data;
        const fx_unpacked traits = fx_traits(format);
        if (traits.curve == FX_IQ6_CUBIC) return; /* never asked for; this drops its code */
        /* One lane gains nothing from a fused copy for each format. */
        if (FX_LANES > 1 && job->n_x_rows == 1)
            job->out[number] = dot_row(row, job->weights->cols, job->tiles, format);
        else
            dot_batch(job, row, job->out + number, unpack, traits.is_signed, traits.curve);
    }
}

#define DEFINE(name, ...)                                                                          \
    static void dot_rows_##name(const fx_linear_job *job, int64_t first, int64_t end) {            \
        dot_rows(job, first, end, FX_GGUF_FORMAT(name, __VA_ARGS__), FX_KERNEL(fx_unpack_##name)); \
    }
FX_GGUF_FORMATS(DEFINE)

#define ENTRY(name, ...) [FX_##name] = dot_rows_##name,
static void (*const kernels[])(const fx_linear_job *, int64_t, int64_t) = {FX_GGUF_FORMATS(ENTRY)};

#ifdef FX_DOT_PRODUCT
#define LINEAR_INT8_CHUNK fx_linear_int8_chunk_dot_product
#else
#define LINEAR_INT8_CHUNK FX_KERNEL(fx_linear_int8_chunk)
#endif

void LINEAR_INT8_CHUNK(void *context, int64_t chunk) {
    const fx_linear_job *job = context;
    const int64_t first = chunk * job->chunk_rows;
    kernels[job->weights->format](job, first, FX_MIN(first + job->chunk_rows, job->weights->rows));
}
