"""Decode, encode and compute on low-bit tensors."""

import importlib as _importlib
import typing as _typing

from . import tcq
from ._base.errors import FormatError
from ._base.version import __version__ as __version__
from ._interop.runtime import CpuInfo, cpu_info
from ._ops.attention.cache import KVCache
from ._ops.attention.verb import attention
from ._ops.decode import dequantize, get_rows
from ._ops.embedding_bag.tables import Tables
from ._ops.embedding_bag.verb import embedding_bag
from ._ops.linear.topk import topk
from ._ops.linear.verb import linear
from ._ops.quantize.verb import quantize
from ._ops.repack import repack
from ._ops.set_rows.verb import set_rows
from ._ops.zeros import zeros
from ._qarray.qarray import QArray
from ._registry.formats import Format, formats

# What files need is imported on first use, to keep `import floatx` quick.
_LAZY = {
    "Checkpoint": ".checkpoint.load",
    "Comparison": ".checkpoint.judge.comparison",
    "Summary": ".checkpoint.convert.summary",
    "compare": ".checkpoint.judge.compare",
    "convert": "._convert",
    "load": ".checkpoint.load",
    "save": ".checkpoint.save",
}

if _typing.TYPE_CHECKING:
    from ._convert import convert
    from .checkpoint.convert.summary import Summary
    from .checkpoint.judge.compare import compare
    from .checkpoint.judge.comparison import Comparison
    from .checkpoint.load import Checkpoint, load
    from .checkpoint.save import save
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'floatx' has no attribute {name!r}")
        globals()[name] = value = getattr(_importlib.import_module(_LAZY[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


__all__ = [
    "Checkpoint",
    "Comparison",
    "CpuInfo",
    "Format",
    "FormatError",
    "KVCache",
    "QArray",
    "Summary",
    "Tables",
    "attention",
    "compare",
    "convert",
    "cpu_info",
    "dequantize",
    "embedding_bag",
    "formats",
    "get_rows",
    "linear",
    "load",
    "quantize",
    "repack",
    "save",
    "set_rows",
    "tcq",
    "topk",
    "zeros",
]
