#include "reader.h"

#include "floatx/formats/trellis.h"
#include "formats/packed_int.h"
#include "panel.h"

/* Far enough to cover the latency of memory at full speed. */
#define LOOKAHEAD_BYTES 2048

#define TILE_FUNCTION(name, ...) FX_KERNEL(fx_decode_##name),
static fx_tile_function *const tile_functions[] = {FX_FORMATS(TILE_FUNCTION)};

#define PANEL_FUNCTION(name, family, values, bytes, extra, gguf, scales, encodes, traits) \
    ((traits) & FX_INTEGER_LEVELS) ? FX_KERNEL(fx_unpack_##name) : NULL,
static fx_panel_function *const panel_functions[] = {FX_FORMATS(PANEL_FUNCTION)};

fx_panel_function *fx_panel_function_of(fx_format format) { return panel_functions[format]; }

static void open_scales(fx_scale_cursor *scales, const fx_tensor *tensor, fx_format operand_dtype) {
    scales->per_row = scales->row_step = scales->window_begin = scales->window_end = 0;
    if (!tensor->scale.data) return;
    scales->per_row = FX_CEIL_DIV(tensor->cols, tensor->run);
    scales->per_tile = FX_TILE / tensor->run, scales->extra = FX_TILE % tensor->run;
    const bool counts_rows = fx_formats[tensor->format].scales == FX_SCALES_PARTS;
    scales->row_step = counts_rows ? scales->per_row : 1;
    scales->has_zero_point = tensor->zero_point.data || tensor->packing.bits;
    /* Every other element's value is exact in both 16-bit types. */
    scales->round_codes = operand_dtype != FX_float32 &&
                          (tensor->format == FX_float8_e8m0fnu || tensor->zero_point.data);
    scales->fused = !tensor->divide && !scales->has_zero_point && !tensor->bias.data &&
                    !scales->round_codes &&
                    (tensor->run % FX_LANES == 0 || tensor->run == 1 || scales->per_row == 1);
}

/* Rows can make a run if they are nothing but whole groups. */
static void open_runs(fx_reader *reader) {
    const fx_tensor *t = reader->tensor;
    const fx_format_info *format = &fx_formats[t->format];
    reader->rows_adjoin = false, reader->stage_rows = 0;
    if (!t->n_axes || !t->cols || t->cols % FX_GROUP) return;
    if (format->row_extra_bytes || t->adjustments.any) return;

    const fx_axis *rows = &t->axes[t->n_axes - 1];
    const bool has_whole_runs = t->scale.data && t->run % FX_GROUP == 0 && t->cols % t->run == 0;
    if (format->scales == FX_SCALES_PARTS) {
        reader->rows_adjoin = has_whole_runs && rows->scale_stride == 1 && fx_is_one_stream(t);
        return;
    }
    const int64_t row_bytes = fx_row_bytes(t);
    const bool scales_adjoin = !t->scale.data || (has_whole_runs && rows->block == 1 &&
                                                  rows->scale_stride == reader->scales.per_row);
    reader->rows_adjoin = rows->stride == row_bytes && scales_adjoin;
    /* Blocks are unpacked a tile at a time. The other formats' work follows their number. */
    if (format->scales == FX_SCALES_INSIDE && t->cols < FX_TILE)
        reader->stage_rows = (int)(FX_STAGE_BYTES / row_bytes);
}

/* As many groups as there are in a tile, a row and a scale's run, all three. */
static int scale_shift(const fx_tensor *t) {
    const int64_t run = t->scale.data && t->run < t->cols ? t->run : t->cols;
    if (fx_formats[t->format].gguf_type >= 0) return 0;
    return __builtin_ctzll(FX_GROUPS | FX_CEIL_DIV(t->cols, FX_GROUP) | FX_CEIL_DIV(run, FX_GROUP));
}

void fx_open_reader(fx_reader *reader, const fx_tensor *tensor, fx_format operand_dtype) {
    reader->tensor = tensor;
    reader->read_stored = tile_functions[tensor->format];
    reader->read_tile = tensor->adjustments.any ? fx_read_adjusted : reader->read_stored;
    reader->operand_dtype = operand_dtype;
    reader->lookahead = LOOKAHEAD_BYTES;
    reader->scale_shift = scale_shift(tensor);
    const bool stays_rotated =
        fx_has_trait(tensor->format, FX_ROTATED) && tensor->parameter[FX_TCQ_ROTATED];
    reader->rotated_run = stays_rotated ? FX_TCQ_GROUP : 0;
    reader->unpacked_ahead = NULL;
    open_scales(&reader->scales, tensor, operand_dtype);
    open_runs(reader);
}

int64_t fx_stage_rows(fx_reader *reader, const int64_t *numbers, int64_t first, int64_t n) {
    const size_t row_bytes = (size_t)fx_row_bytes(reader->tensor);
    uint8_t *to = reader->stage;
    n = FX_MIN(n, reader->stage_rows);
    for (int64_t i = first; i < first + n; i++, to += row_bytes)
        memcpy(to, fx_locate_row(reader->tensor, numbers ? numbers[i] : i).data, row_bytes);
    memset(to, 0, FX_STAGE_SLACK);
    reader->row = reader->stage, reader->end = to + FX_STAGE_SLACK;
    return n;
}
