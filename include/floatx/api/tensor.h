/* How a kernel sees a quantised tensor: rows of packed values, and where each row's scales are.
 * The Python side (_base/layout.py) has checked every size and stride, so kernels trust them. */
#ifndef FLOATX_TENSOR_H
#define FLOATX_TENSOR_H

#include "../base.h"
#include "../formats.h"

#define FX_MAX_AXES 16
#define FX_MAX_SIDE 4

/* An axis above the last. Rows are numbered in C order over these axes. */
typedef struct {
    int64_t size;
    int64_t stride;       /* in bytes */
    int64_t block;        /* how many positions share a scale */
    int64_t scale_stride; /* in scales */
} fx_axis;

/* A contiguous array of numbers in a dense or one-byte element format, or absent (NULL). */
typedef struct {
    const uint8_t *data;
    fx_format format;
    bool single; /* one number that serves everywhere */
} fx_operand;

/* A matrix of unsigned fields. Each of its lines is a stream of 32-bit words, which are filled from
 * the lowest bit up. */
typedef struct {
    const uint8_t *words;         /* or NULL */
    int64_t line_step, word_step; /* in words: to the next stream, and within one */
    int style;
} fx_streams;

enum {
    FX_DOWN = 1,        /* the lines are columns, and not rows */
    FX_INTERLEAVED = 2, /* each eight fields lie in the order 0, 2, 4, 6, 1, 3, 5, 7 */
    FX_ONE_LOW = 4,     /* each is stored one too low */
    FX_SIGNED = 8,      /* each is stored as two's complement of itself less the middle field */
};

/* Where the parts of packed integers lie (formats/packed_int.h). */
typedef struct {
    int bits;
    int zero;                     /* the zero point, if there are no `zeros` */
    fx_streams codes, zeros;      /* [rows, columns] and [rows, groups] */
    int64_t n_groups;             /* in a row */
    int64_t row_step, group_step; /* among the scales, and the biases */
    /* An int32 for each column, or NULL: its group, and where in the row its code is. */
    const uint8_t *groups, *places;
} fx_packing;

/* Steps that some checkpoints take after decoding, in this order (formats/adjustments.h). Only a
 * reader takes them, so a short cut past it is not for a tensor that has `any`. */
typedef struct {
    bool any, swap_pairs, column_divide;
    int rotation; /* how many columns are mixed, or 0 */
    fx_operand row_scale, column_scale;
} fx_adjustments;

typedef struct {
    fx_format format;
    const uint8_t *data;
    const uint8_t *end; /* on the CPU: all from the lowest row up to here may be read */
    int64_t rows, cols;
    int n_axes;
    fx_axis axes[FX_MAX_AXES];

    /* value = (code - zero_point) * (scale * global_scale) + bias, for element formats. */
    fx_operand scale, global_scale, zero_point, bias;
    int64_t run; /* how many columns share a scale */
    bool divide, global_divide;

    /* With FX_SCALES_PARTS, the axes count stored rows in `scale_stride`, and step nowhere. */
    int64_t first_row, height; /* of the view, and of a stored matrix */
    bool in_bands;             /* it is stored by columns, and the last axis takes rows in order */
    fx_packing packing;

    /* Further arrays and numbers, such as a codebook. A family's header names its slots. */
    const void *side[FX_MAX_SIDE];
    int64_t parameter[FX_MAX_SIDE];

    fx_adjustments adjustments;
} fx_tensor;

typedef struct {
    const uint8_t *data;
    int64_t first_scale;
} fx_row;

FX_INLINE fx_row fx_locate_row(const fx_tensor *tensor, int64_t number) {
    fx_row row = {tensor->data, 0};
    for (int a = tensor->n_axes - 1; a >= 0; a--) {
        const fx_axis *axis = &tensor->axes[a];
        int64_t position = number;
        if (a > 0) position %= axis->size, number /= axis->size;
        row.data += position * axis->stride;
        if (axis->scale_stride) row.first_scale += position / axis->block * axis->scale_stride;
    }
    return row;
}

/* With FX_SCALES_PARTS: the `row` that the format's definition takes. */
FX_INLINE int64_t fx_stored_row(const fx_tensor *tensor, int64_t number) {
    return tensor->first_row + fx_locate_row(tensor, number).first_scale;
}

#endif
