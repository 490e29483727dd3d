"""Decode, encode and compute on low-bit tensors at the speed of memory."""

from . import tcq
from ._decode import dequantize, get_rows
from ._embedding_bag import embedding_bag
from ._encode import quantize
from ._errors import FormatError
from ._formats import Format, formats
from ._linear import linear
from ._qarray import QArray
from ._runtime import CpuInfo, cpu_info
from ._set_rows import set_rows
from ._zeros import zeros
from .checkpoint import convert, load, save

__version__ = "0.1.0"

__all__ = [
    "CpuInfo",
    "Format",
    "FormatError",
    "QArray",
    "convert",
    "cpu_info",
    "dequantize",
    "embedding_bag",
    "formats",
    "get_rows",
    "linear",
    "load",
    "quantize",
    "save",
    "set_rows",
    "tcq",
    "zeros",
]
