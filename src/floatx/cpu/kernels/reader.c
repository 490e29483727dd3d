#include "reader.h"

/* Far enough to cover the latency of memory at full speed. */
#define LOOKAHEAD_BYTES 2048

#define TILE_FUNCTION(name, ...) FX_KERNEL(fx_decode_##name),
static fx_tile_function *const tile_functions[] = {FX_FORMATS(TILE_FUNCTION)};

void fx_open_reader(fx_reader *reader, const fx_tensor *tensor, fx_format operand_dtype) {
    reader->tensor = tensor;
    reader->read_tile = tile_functions[tensor->format];
    reader->operand_dtype = operand_dtype;
    reader->lookahead = LOOKAHEAD_BYTES;
    reader->unpacked_ahead = NULL;

    fx_scale_cursor *scales = &reader->scales;
    scales->per_row = scales->window_begin = scales->window_end = 0;
    if (tensor->scale.data) {
        scales->per_row = FX_CEIL_DIV(tensor->cols, tensor->run);
        scales->per_tile = FX_TILE / tensor->run, scales->extra = FX_TILE % tensor->run;
        /* Every other element's value is exact in both 16-bit types. */
        scales->round_codes = operand_dtype != FX_float32 &&
                              (tensor->format == FX_float8_e8m0fnu || tensor->zero_point.data);
        scales->fused = !tensor->divide && !tensor->zero_point.data && !tensor->bias.data &&
                        !scales->round_codes &&
                        (tensor->run % FX_LANES == 0 || scales->per_row == 1);
    }
}
