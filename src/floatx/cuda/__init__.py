"""The CUDA back end (_base/backend.py). Nothing in it is public.

The verbs have made the arrays' device the current one. No function synchronises unless it is asked
to `check`.
"""

try:
    import cupy  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "arrays on a GPU need CuPy: install floatx[cuda13], or floatx[cuda12] for CUDA 12",
        name="cupy",
    ) from error

from . import exchange, namespace
from .ops.decode import decode
from .ops.embedding_bag import Tables, embedding_bag
from .ops.linear import LINEAR_PANEL_ROWS, linear
from .ops.quantize import block_maxima, compute_scales, encode_elements, encode_rowwise
from .ops.set_rows import keep_last_mentions, put_rows
from .ops.tcq import tcq_encode, tcq_encode_rows, tcq_transform
from .tensor import Tensor, matrix

__all__ = [
    "LINEAR_PANEL_ROWS",
    "Tables",
    "Tensor",
    "block_maxima",
    "compute_scales",
    "decode",
    "embedding_bag",
    "encode_elements",
    "encode_rowwise",
    "exchange",
    "keep_last_mentions",
    "linear",
    "matrix",
    "namespace",
    "put_rows",
    "tcq_encode",
    "tcq_encode_rows",
    "tcq_transform",
]
