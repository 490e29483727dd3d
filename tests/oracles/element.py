"""Element formats, by ml_dtypes and NumPy arithmetic."""

from fractions import Fraction

import ml_dtypes
import numpy as np

import floatx as fx
from oracles import Sample

SCHEMES = {
    "mxfp8": ("float8_e4m3fn", 32, ml_dtypes.float8_e8m0fnu),
    "mxfp4": ("float4_e2m1fn_x2", 32, ml_dtypes.float8_e8m0fnu),
    "nvfp4": ("float4_e2m1fn_x2", 16, ml_dtypes.float8_e4m3fn),
}
PLAIN = [n for n, f in fx.formats().items() if f.family == "element" and n not in SCHEMES]


def code_values(data, element):
    if element.endswith("_x2"):
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    name = element.removesuffix("_x2")
    return data.view(getattr(ml_dtypes, name, name)).astype(np.float32)


def random_codes(element, shape, rng):
    per_byte = 2 if element.endswith("_x2") else 1
    return rng.integers(0, 256, (*shape[:-1], shape[-1] // per_byte), np.uint8)


def random_scales(shape, rng):
    """Half of them ordinary, half any float32 at all."""
    anything = rng.integers(0, 2**32, shape, np.uint32).view(np.float32)
    return np.where(rng.random(shape) < 0.5, rng.normal(size=shape).astype(np.float32), anything)


def expanded(grid, block, shape):
    """One float32 entry for each value."""
    index = np.ix_(*(np.arange(size) // run for size, run in zip(shape, block, strict=True)))
    with np.errstate(all="ignore"):
        return grid.astype(np.float32)[index]


def fused_multiply_add(a, b, c):
    """Of finite float32 arrays. Where float64 lands on a float32 tie, exact arithmetic decides."""
    a, b, c = (x.astype(np.float64) for x in np.broadcast_arrays(a, b, c))
    wide = a * b + c
    for i in map(tuple, np.argwhere(wide.view(np.uint64) % 2**29 == 2**28)):
        error = Fraction(a[i]) * Fraction(b[i]) + Fraction(c[i]) - Fraction(wide[i])
        if error:
            wide[i] = np.nextafter(wide[i], np.inf if error > 0 else -np.inf)
    return wide.astype(np.float32)


def sample(format, rows, cols, rng):
    element, run, scale_dtype = SCHEMES.get(format.name, (format.name, None, None))
    data = random_codes(element, (rows, cols), rng)
    block = (1, run) if run else (2, int(rng.choice([1, 5, 16, 24, 128])))
    grid = (-(-rows // block[0]), -(-cols // block[1]))
    scale = random_codes("uint8", grid, rng).view(scale_dtype) if run else random_scales(grid, rng)
    with np.errstate(all="ignore"):
        expected = code_values(data, element) * expanded(scale, block, (rows, cols))
    return Sample(
        lambda place: fx.QArray(place(data), format.name, scale=place(scale), block=block), expected
    )
