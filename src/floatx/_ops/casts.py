"""Conversions between float types that give NumPy's bits on a GPU too. CuPy's flush subnormals."""

from typing import Any

import numpy as np

from floatx._base.arrays import Array
from floatx._base.dtypes import FLOATS, FP8, dtype_name
from floatx._interop.arrays import cuda, on_host
from floatx._interop.devices import converted
from floatx._qarray.values import describe

from .quantize.verb import quantize


def cast(array: Array, dtype: Any) -> Array:
    """`array` as a contiguous one of that dtype; a copy only if need be."""
    source, target = dtype_name(array.dtype), dtype_name(np.dtype(dtype))
    if on_host(array) or source == target or source not in FLOATS or target not in FLOATS:
        return converted(array, dtype)
    if target in FP8:
        return quantize(array, target, saturate=False).data.view(dtype)
    if target == "float64":
        return cuda().namespace.widened(describe(array, source).decoded())
    return describe(array, source).decoded(dtype=target)
