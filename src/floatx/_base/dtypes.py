"""The NumPy dtypes that floatx knows."""

import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

DType = np.dtype[Any]


@cache
def named(name: str) -> DType:
    """ml_dtypes takes several times as long to import as NumPy, so it waits until it is needed."""
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def item_bytes(name: str) -> int:
    return 1 if name in FP8_NAMES else 2 if name == "bfloat16" else named(name).itemsize


class _ByName(Mapping[str, DType]):
    def __init__(self, *names: str) -> None:
        self._names = dict.fromkeys(names)

    def __getitem__(self, name: str) -> DType:
        if name not in self._names:
            raise KeyError(name)
        return named(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


FP8_NAMES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")

FP8 = _ByName(*FP8_NAMES)
OUTPUTS = _ByName("float32", "float16", "bfloat16")
FLOATS = _ByName(*OUTPUTS, "float64", *FP8)


def dtype_name(dtype: DType) -> str:
    """`dtype.name` for floats and bytes, without the microseconds that it takes."""
    return dtype.type.__name__


def output_name(dtype: Any) -> str:
    """Checks a verb's `dtype` argument: a name, or a dtype of NumPy or PyTorch."""
    if isinstance(dtype, str) and dtype in OUTPUTS:
        return dtype
    if isinstance(dtype, type) and issubclass(dtype, np.generic) and dtype.__name__ in OUTPUTS:
        return dtype.__name__
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        name = str(dtype).removeprefix("torch.")
    else:
        try:
            name = str(np.dtype(dtype))
        except (TypeError, ValueError, SyntaxError):  # NumPy parses a name that has commas
            name = repr(dtype)
    if name not in OUTPUTS:
        raise ValueError(f"dtype must be float32, float16 or bfloat16, not {name}")
    return name
