"""Whether floats are all finite, from their bits: as fast as memory, and with no temporary."""

from floatx._base.arrays import Array

# The least magnitude that is an infinity or a NaN.
_FIRST_SPECIAL = {
    "float64": 0x7FF0 << 48,
    "float32": 0x7F80_0000,
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float8_e5m2": 0x7C,
    "float8_e4m3fn": 0x7F,
}


def all_finite(values: Array, dtype: str) -> bool:
    """`values` holds the bits of `dtype`. Taken as signed, the greatest bits are those of the
    largest positive value, and taken as unsigned, those of the largest negative one."""
    signed, unsigned = (values.view(f"{kind}{values.itemsize}") for kind in "iu")
    sign = 1 << 8 * values.itemsize - 1
    if dtype == "float8_e8m0fnu":
        return int(unsigned.max(initial=0)) < 0xFF
    if dtype.endswith("fnuz"):  # whose NaN is the negative zero of other types
        return int(signed.min(initial=0)) > -sign
    special = _FIRST_SPECIAL[dtype]
    return int(signed.max(initial=0)) < special and int(unsigned.max(initial=0)) < sign + special
