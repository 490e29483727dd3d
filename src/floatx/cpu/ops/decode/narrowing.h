/* A short cut from the commonest FP8 to 16-bit outputs, for what scaled_tables.h cannot take:
 * float16, and a scale for each column. Values go from their codes to the sink in registers. */
#ifndef FLOATX_NARROWING_H
#define FLOATX_NARROWING_H

#include "tiles/short_cut.h"

/* NULL if there is none. It needs no context. */
#define fx_narrowing_short_cut FX_KERNEL(fx_narrowing_short_cut)
fx_short_cut *fx_narrowing_short_cut(const fx_reader *reader, fx_format dtype);

#endif
