/* A position in a tensor, from which up to FX_TILE values of one row can be read. The divisions
 * that find a row and its scales are made once for all of them.
 *
 *     JIT_FORMAT   the format of the tensor being read
 *     JIT_SCALE, JIT_WHOLE_QUADS and so on   its fx_scaling */
#ifndef FLOATX_CUDA_TILE_CUH
#define FLOATX_CUDA_TILE_CUH

#include "floatx/api/tensor.h"
#include "lanes/quad.cuh"
#include "lanes/warp.cuh"

#define FX_TILE 1024 /* as in launch.py */
#define FX_ABSENT (-1)

/* What is known of a tensor's axes and scales when a kernel is compiled. */
struct fx_scaling {
    int scale, global_scale, zero_point, bias; /* formats, or FX_ABSENT */
    int divide, global_divide;
    int operand_dtype; /* code and scale are rounded to this first */
    int whole_quads;   /* no quad straddles the end of a row, or of a scale's run */
    int run, one_run;  /* the run if it is a power of two, or else 0; whether it covers a row */
    int flat;          /* there is at most one axis above the last */
    int row_blocks;    /* along the lowest of those, rows share their scales in blocks */
};

#define FX_SCALING(P)                                                                          \
    fx_scaling {                                                                               \
        P##_SCALE, P##_GLOBAL_SCALE, P##_ZERO_POINT, P##_BIAS, P##_DIVIDE, P##_GLOBAL_DIVIDE,  \
            P##_OPERAND_DTYPE, P##_WHOLE_QUADS, P##_RUN, P##_ONE_RUN, P##_FLAT, P##_ROW_BLOCKS \
    }

struct fx_tile {
    const fx_tensor *tensor;
    fx_scaling scaling;
    const uint8_t *row;
    uint64_t col;
    uint32_t n; /* how many values it has */
    int64_t first_scale;
    uint32_t phase, reciprocal; /* see fx_scale_index */
    uint64_t row_number;        /* for adjustments, which fx_tile_of does not provide for */
};

FX_INLINE fx_row moved_along(fx_row row, const fx_axis &axis, uint64_t position, fx_scaling how) {
    row.data += position * axis.stride;
    row.first_scale += (how.row_blocks ? position / axis.block : position) * axis.scale_stride;
    return row;
}

/* fx_locate_row, which for a matrix has no loop and mostly no division. */
FX_INLINE fx_row fx_locate(const fx_tensor &tensor, uint64_t number,
                           fx_scaling how = FX_SCALING(JIT)) {
    return how.flat ? moved_along({tensor.data, 0}, tensor.axes[0], number, how)
                    : fx_locate_row(&tensor, number);
}

/* A row, and those after it along the lowest axis, which are as quick to find as a matrix's. */
struct fx_line {
    fx_row origin;
    fx_axis axis;
    uint64_t position, row_number;
};

FX_INLINE fx_line fx_line_from(const fx_tensor &tensor, uint64_t number) {
    if (JIT_FLAT) return {{tensor.data, 0}, tensor.axes[0], number, number};
    const fx_axis axis = tensor.axes[tensor.n_axes - 1];
    const uint64_t position = number % axis.size;
    return {fx_locate_row(&tensor, number - position), axis, position, number};
}

/* `col` is a multiple of FX_TILE. */
FX_INLINE fx_tile fx_tile_of(const fx_tensor &tensor, fx_row row, uint64_t col,
                             fx_scaling scaling = FX_SCALING(JIT)) {
    const uint32_t n = (uint32_t)FX_MIN(tensor.cols - col, FX_TILE);
    fx_tile tile = {&tensor, scaling, row.data, col, n, row.first_scale, 0, 0, 0};
    if (scaling.scale == FX_ABSENT || scaling.one_run) return tile;
    if (scaling.run) {
        tile.first_scale += col / scaling.run;
    } else {
        /* At most one run longer than the tile ends in it, so its start may as well be cut off. */
        const uint64_t run = tensor.run, phase = col % run;
        const uint32_t short_run = (uint32_t)FX_MIN(run, FX_TILE);
        tile.first_scale += col / run;
        tile.phase = short_run - (uint32_t)FX_MIN(run - phase, short_run);
        tile.reciprocal = FX_CEIL_DIV(1u << 22, short_run);
    }
    return tile;
}

FX_INLINE fx_tile fx_seek(const fx_tensor &tensor, uint64_t row, uint64_t col,
                          fx_scaling scaling = FX_SCALING(JIT)) {
    fx_tile tile = fx_tile_of(tensor, fx_locate(tensor, row, scaling), col, scaling);
    tile.row_number = row;
    return tile;
}

/* Divides by multiplying. That is exact, as the dividend is below 2^11 and the reciprocal errs by
 * less than one part in 2^12. */
FX_INLINE int64_t fx_scale_index(const fx_tile &tile, uint32_t i) {
    if (tile.scaling.one_run) return tile.first_scale;
    if (tile.scaling.run) return tile.first_scale + i / (uint32_t)tile.scaling.run;
    return tile.first_scale + ((tile.phase + i) * tile.reciprocal >> 22);
}

/* Position i + j, or the row's last if that lies beyond it. */
FX_INLINE uint32_t fx_within(const fx_tile &tile, uint32_t i, int j) {
    return tile.scaling.whole_quads ? i + j : FX_MIN(i + j, tile.n - 1);
}

/* A thread's share when rows are cut into pieces of `width` values, and each piece goes to
 * `n_lanes` neighbouring threads. */
struct fx_share {
    uint64_t row, col;
    uint32_t first; /* where in the piece this thread's first quad is */
};

FX_INLINE fx_share fx_my_share(uint64_t cols, uint32_t width, uint32_t n_lanes) {
    const uint64_t number = fx_thread() / n_lanes, per_row = FX_CEIL_DIV(cols, width);
    return {number / per_row, number % per_row * width, 4 * (threadIdx.x % n_lanes)};
}

#endif
