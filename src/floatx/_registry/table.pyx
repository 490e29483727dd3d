# cython: language_level=3, freethreading_compatible=True, auto_pickle=False
"""The lists of include/floatx, as Python's."""


cdef extern from "floatx/api/tensor.h":
    """
    #include "floatx/encode/scale_rules.h"

    #define FX_NAMES(name, family, ...) #name " " #family "\\n"
    #define FX_VARIANT(name, format, block, scale) #name " " #format " " #block " " #scale "\\n"
    #define FX_RULE(name, format) #name " " #format "\\n"
    static const char *fx_format_names = FX_FORMATS(FX_NAMES);
    static const char *fx_variants = FX_VARIANTS(FX_VARIANT);
    static const char *fx_scale_rules = FX_SCALE_RULES(FX_RULE);
    """
    ctypedef struct fx_format_info:
        int block_values, block_bytes, row_extra_bytes, gguf_type, scales, encodes, traits

    const fx_format_info *fx_formats
    const char *fx_format_names
    const char *fx_variants
    const char *fx_scale_rules

    enum:
        FX_MAX_AXES
        FX_SCALES_NONE, FX_SCALES_BESIDE, FX_SCALES_INSIDE, FX_SCALES_PARTS
        FX_ON_NEITHER, FX_ON_CPU, FX_ON_BOTH
        FX_INTEGER_LEVELS, FX_ROTATED, FX_CODEBOOK, FX_SCALES_OF_16


cdef list words(const char *lines):
    return [tuple(line.split()) for line in lines.decode().splitlines()]


cdef dict describe(int number, str name, str family):
    cdef const fx_format_info *info = &fx_formats[number]
    places = {FX_SCALES_NONE: "none", FX_SCALES_BESIDE: "beside", FX_SCALES_INSIDE: "inside",
              FX_SCALES_PARTS: "parts"}
    devices = {FX_ON_NEITHER: (), FX_ON_CPU: ("cpu",), FX_ON_BOTH: ("cpu", "cuda")}
    return {
        "name": name,
        "kernel": name,
        "family": family,
        "block_values": info.block_values,
        "block_bytes": info.block_bytes,
        "row_extra_bytes": info.row_extra_bytes,
        "gguf_type": info.gguf_type if info.gguf_type >= 0 else None,
        "scales": places[info.scales],
        "encodes_on": devices[info.encodes],
        "has_integer_levels": bool(info.traits & FX_INTEGER_LEVELS),
        "is_rotated": bool(info.traits & FX_ROTATED),
        "has_codebook": bool(info.traits & FX_CODEBOOK),
        "has_scales_of_16": bool(info.traits & FX_SCALES_OF_16),
    }


FORMATS = [describe(i, name, family) for i, (name, family) in enumerate(words(fx_format_names))]
VARIANTS = words(fx_variants)
SCALE_RULES = dict(words(fx_scale_rules))
MAX_AXES = FX_MAX_AXES
