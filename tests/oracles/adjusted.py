"""Any sample with adjustments, which NumPy takes as their definitions say."""

import functools

import numpy as np

from floatx._qarray.qarray import values_of, wrap
from floatx._qarray.values import describe, rebuild
from oracles import Sample, sample

H4 = np.ones((4, 4)) - 2 * np.eye(4)[::-1]

# For each of the steps, a format that some checkpoint takes it on, and then all together.
CASES = [
    ("nvfp4", 304, {"swap_pairs": True}),
    ("uint4_x2", 38, {"swap_pairs": True, "column_scale": True}),
    ("gguf_nvfp4", 64, {"row_scale": True}),
    ("awq", 301, {"column_scale": True, "column_divide": True}),
    ("rowwise8", 48, {"row_scale": True}),
    *(("int8", cols, {"rotation": r}) for r, cols in [(4, 20), (16, 304), (64, 320), (256, 512)]),
    ("int8", 2048, {"rotation": 1024, "row_scale": True}),
    ("int8", 4096, {"rotation": 4096}),
    ("int8", 512, {"swap_pairs": True, "rotation": 64, "row_scale": True, "column_scale": True}),
]


def adjusted(name, shape, rng, **options):
    """For a scale in `options`, True draws one. int8 is unscaled, and may have any rank."""
    if name == "int8":
        codes = rng.integers(-128, 128, shape, np.int8) * (rng.random(shape) < 0.9)
        codes[..., 0, :] = 0
        stored = Sample(lambda place: wrap(describe(place(codes), name)), codes.astype(np.float32))
    else:
        stored = sample(name, *shape, rng)

    values = stored.expected
    if options.get("swap_pairs"):
        values = values[..., np.arange(shape[-1]) ^ 1]
    if size := options.get("rotation"):
        h = functools.reduce(np.kron, [(H4 / 2).astype(np.float32)] * (size.bit_length() // 2))
        values = (values.reshape(-1, size) @ h + np.float32(0)).reshape(shape)
    with np.errstate(all="ignore"):
        if options.get("row_scale"):
            options["row_scale"] = rng.normal(size=shape[:-1]).astype(np.float32)
            values = values * options["row_scale"][..., None]
        if options.get("column_scale"):
            options["column_scale"] = rng.uniform(0.5, 2, shape[-1]).astype(np.float16)
            operation = np.divide if options.get("column_divide") else np.multiply
            values = operation(values, options["column_scale"].astype(np.float32))

    def build(place):
        v = values_of(stored.build(place))
        placed = {k: place(o) if isinstance(o, np.ndarray) else o for k, o in options.items()}
        return wrap(rebuild(v.data, v.format, **v.options(), **placed))

    return Sample(build, values)
