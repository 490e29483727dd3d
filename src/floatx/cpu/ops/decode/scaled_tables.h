/* A short cut from FP4 and FP8 to 16-bit outputs, which never touches float32 lanes.
 *
 * Under one scale, FP4 has only 16 results, so they are computed and rounded once, and then looked
 * up by byte shuffles. So has FP8 if the output is bfloat16, but for the sign and a power of two,
 * which integer arithmetic adds. This takes a third of the instructions of the general path. */
#ifndef FLOATX_SCALED_TABLES_H
#define FLOATX_SCALED_TABLES_H

#include "tiles/short_cut.h"

typedef struct {
    uint8_t low[16], high[16];
} fx_half_table;

/* For FP4, one for each scale byte. For FP8, a cache. */
typedef struct {
    _Alignas(64) fx_half_table table[256];
    uint32_t scale_bits[256]; /* that each was made for, or 0 */
    float first_values[16];   /* of the codes 0 to 15 */
} fx_scaled_tables;

/* Prepares `tables`, the context of the short cut, and returns that or NULL if there is none. */
#define fx_open_scaled_tables FX_KERNEL(fx_open_scaled_tables)
fx_short_cut *fx_open_scaled_tables(const fx_reader *reader, fx_format dtype,
                                    fx_scaled_tables *tables);

#endif
