/* Computed scales for the element formats: the maximum of each block, and a recipe's scale for it.
 */
#include "source.h"

#include "floatx/encode/recipes.h"

/* Other threads may have other parts of the same block. */
FX_INLINE void raise_to(float *shared, float value) {
    float seen;
    __atomic_load(shared, &seen, __ATOMIC_RELAXED);
    while (seen < value && !__atomic_compare_exchange(shared, &seen, &value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
    }
}

/* Adding zero makes the two zeros one, so that the order of comparing cannot matter. */
FX_INLINE vf32 measured(const uint8_t *values, int i, fx_maximum_of of) {
    const vf32 x = load_f32(values + 4 * i);
    return of == FX_OF_MAGNITUDES ? absolute(x) : of == FX_OF_VALUES ? x + 0.0f : 0.0f - x;
}

/* Of values `first` to `end` - 1 in a tile. */
FX_INLINE float maximum_of_run(const uint8_t *values, int first, int end, fx_maximum_of of) {
    const int last = FX_MAX(end - FX_LANES, 0);
    vf32 largest = measured(values, last, of);
    if (end - first < FX_LANES) {
        const vi32 i = (vi32)lane_numbers() + last;
        const vf32 nothing = splat(-__builtin_inff());
        largest = choose(less_i32(i, (vi32)splat_u32(first)), nothing, largest);
        largest = choose(less_i32(i, (vi32)splat_u32(end)), largest, nothing);
    }
    for (int i = first; i < last; i += FX_LANES)
        largest = maximum(largest, measured(values, i, of));
    return greatest_of_lanes(largest);
}

FX_INLINE void block_maxima(const fx_encode_job *job, int64_t chunk, fx_maximum_of of) {
    const fx_tensor *target = job->target;
    const int64_t run = target->run;
    bool within_tiles = FX_TILE % run == 0 || target->cols <= FX_TILE;
    for (int a = 0; a < target->n_axes; a++) within_tiles &= target->axes[a].block == 1;

    fx_source source;
    float *block = NULL;
    int64_t left = 0; /* of the present run */
    for (fx_open_source(&source, job, chunk); fx_next_values(&source);) {
        if (!fx_require_finite(&source)) return;
        if (fx_starts_row(&source)) {
            const int64_t first_scale = fx_locate_row(target, source.row).first_scale;
            block = (float *)target->scale.data + first_scale + source.col / run;
            left = run - source.col % run;
        }
        if (within_tiles && source.n == FX_TILE && run == 16) {
            for (int i = 0; i < FX_TILE; i += 16)
                *block++ = maximum_of_run(source.values + 4 * i, 0, 16, of);
            continue;
        }
        for (int i = 0, end; i < source.n; i = end) {
            end = (int)FX_MIN(i + left, source.n);
            const float largest = maximum_of_run(source.values, i, end, of);
            if (within_tiles)
                *block = largest;
            else
                raise_to(block, largest);
            if (!(left -= end - i)) block++, left = run;
        }
    }
}

void FX_KERNEL(fx_block_maxima_chunk)(void *context, int64_t chunk) {
    const fx_encode_job *job = context;
    if (job->maximum_of == FX_OF_MAGNITUDES)
        block_maxima(job, chunk, FX_OF_MAGNITUDES);
    else
        block_maxima(job, chunk, job->maximum_of);
}

#define SCALE_FORMAT(name, format) FX_##format,
static const fx_format scale_formats[] = {FX_SCALE_RULES(SCALE_FORMAT)};

void FX_KERNEL(fx_compute_scales_chunk)(void *context, int64_t chunk) {
    const fx_scales_job *job = context;
    const fx_format format = scale_formats[job->rule];
    const int size = fx_formats[format].block_bytes;
    const int64_t end = FX_MIN((chunk + 1) * FX_SCALES_PER_CHUNK, job->n);
    float tile[FX_TILE] = {0};
    uint8_t stored[4 * FX_TILE];

    for (int64_t first = chunk * FX_SCALES_PER_CHUNK; first < end; first += FX_TILE) {
        const int n = (int)FX_MIN(end - first, FX_TILE);
        memcpy(tile, job->maxima + first, 4 * (size_t)n);
        FOR_VECTORS(i, n) {
            const fx_block_scale scale =
                block_scale(job->rule, load_f32(tile + i), job->element, job->global_scale);
            store_f32(tile + i, scale.factor);
            if (size == 4)
                store_f32(stored + 4 * i, scale.stored);
            else if (size == 2)
                store_bf16_pair(stored + 2 * i, scale.stored, scale.stored);
            else
                store_u8(stored + i, element_code(scale.stored, format, true));
        }
        memcpy(job->maxima + first, tile, 4 * (size_t)n);
        memcpy(job->scales + first * size, stored, (size_t)n * size);
    }
}
