"""The NumPy dtypes that floatx knows."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

FP8_NAMES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")

FP8: dict[str, DType] = {name: np.dtype(getattr(ml_dtypes, name)) for name in FP8_NAMES}
OUTPUTS: dict[str, DType] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
FLOATS: dict[str, DType] = {**OUTPUTS, "float64": np.dtype(np.float64), **FP8}

_OUTPUT_NAMES = {key: name for name, dtype in OUTPUTS.items() for key in (name, dtype.type)}


def dtype_name(dtype: DType) -> str:
    """`dtype.name` for floats and bytes, without the microseconds that it takes."""
    return dtype.type.__name__


def output_name(dtype: Any) -> str:
    """Checks a verb's `dtype` argument: a name, or a dtype of NumPy or PyTorch."""
    if isinstance(dtype, (str, type)) and dtype in _OUTPUT_NAMES:
        return _OUTPUT_NAMES[dtype]
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        name = str(dtype).removeprefix("torch.")
    else:
        try:
            name = str(np.dtype(dtype))
        except TypeError:
            name = repr(dtype)
    if name not in OUTPUTS:
        raise ValueError(f"dtype must be float32, float16 or bfloat16, not {name}")
    return name
