/* The list of formats as data. */
#include "floatx/floatx.h"

#define DESCRIBE(name, family, ...) {#name, #family, __VA_ARGS__},
const fx_format_info fx_formats[FX_FORMAT_COUNT] = {FX_FORMATS(DESCRIBE)};
