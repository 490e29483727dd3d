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
from .ops.attention import attend, centre_tiles, put_tokens
from .ops.decode import decode
from .ops.embedding_bag import Tables, embedding_bag
from .ops.linear import LINEAR_PANEL_ROWS, apply_layer, linear
from .ops.quantize import (
    block_maxima,
    compute_scales,
    encode_blocks,
    encode_elements,
    encode_gguf,
    encode_rowwise,
)
from .ops.set_rows import put_rows
from .ops.tcq import tcq_encode, tcq_encode_rows, tcq_transform
from .places import Places, find_rows
from .tensor import Tensor, matrix, placed

__all__ = [
    "LINEAR_PANEL_ROWS",
    "Places",
    "Tables",
    "Tensor",
    "apply_layer",
    "attend",
    "block_maxima",
    "centre_tiles",
    "compute_scales",
    "decode",
    "embedding_bag",
    "encode_blocks",
    "encode_elements",
    "encode_gguf",
    "encode_rowwise",
    "exchange",
    "find_rows",
    "linear",
    "matrix",
    "namespace",
    "placed",
    "put_rows",
    "put_tokens",
    "tcq_encode",
    "tcq_encode_rows",
    "tcq_transform",
]
