"""A native ggml, through ctypes. FLOATX_BENCH_GGML names its folder; `make bench` builds one."""

import ctypes
import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

from floatx._registry.formats import REGISTRY

_CONVERT_ROW = CFUNCTYPE(None, c_void_p, c_void_p, c_int64)


class Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_values", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", _CONVERT_ROW),
    )


class CpuTraits(ctypes.Structure):
    _fields_ = (("from_float", c_void_p), ("vec_dot", c_void_p), ("vec_dot_type", c_int))


@cache
def library(name: str) -> ctypes.CDLL:
    folder = os.environ.get("FLOATX_BENCH_GGML")
    if not folder:
        raise SystemExit("set FLOATX_BENCH_GGML to a folder of ggml's libraries, or use make bench")
    return ctypes.CDLL(str(min(Path(folder).glob(f"lib{name}.*"))))


def type_id(format: str) -> int:
    return REGISTRY[format].gguf_type


def cpu_traits(type_number: int) -> CpuTraits:
    cpu = library("ggml-cpu")
    cpu.ggml_cpu_init()
    cpu.ggml_get_type_traits_cpu.restype = POINTER(CpuTraits)
    return cpu.ggml_get_type_traits_cpu(type_number).contents


def decoder(format: str, data: np.ndarray, out: np.ndarray) -> Callable[[], None] | None:
    """ggml's decoding of `data` into `out`, or None if it has none for the format."""
    if type_id(format) > 42:  # ik_llama.cpp's
        return None
    base = library("ggml-base")
    base.ggml_get_type_traits.restype = POINTER(Traits)
    to_float = base.ggml_get_type_traits(type_id(format)).contents.to_float
    return (lambda: to_float(data.ctypes.data, out.ctypes.data, out.size)) if to_float else None


def quantize(x: np.ndarray, format: str, importance: np.ndarray | None = None) -> np.ndarray:
    """ggml's encoding of a contiguous float32 matrix."""
    out = np.zeros((len(x), REGISTRY[format].row_bytes(x.shape[1])), np.uint8)
    encode = library("ggml-base").ggml_quantize_chunk
    encode.argtypes = (c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
    weights = None if importance is None else importance.ctypes.data
    encode(type_id(format), x.ctypes.data, out.ctypes.data, 0, *x.shape, weights)
    return out
