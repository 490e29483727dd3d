"""Plain floats, by NumPy's casts."""

import ml_dtypes
import numpy as np

import floatx as fx
from oracles import Sample


def sample(format, rows, cols, rng):
    dtype = np.dtype(getattr(ml_dtypes, format.name, format.name))
    data = rng.integers(0, 256, (rows, cols * dtype.itemsize), np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        if format.name == "float64":
            data = np.ldexp(rng.normal(size=data.shape), rng.integers(-160, 135, data.shape))
        expected = data.astype(np.float32)
    return Sample(lambda place: fx.QArray(place(data), format.name), expected)
