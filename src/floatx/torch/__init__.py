"""PyTorch's layers, and transformers' models, with weights and caches that stay packed."""

import typing as _typing

from ._layers import Embedding, EmbeddingBag, Linear
from ._loading import load_model, load_tokenizer
from ._quantize import quantize_
from ._tables import Tables

if _typing.TYPE_CHECKING:
    from ._cache import Cache
else:

    def __getattr__(name: str) -> object:
        """Cache is one of transformers' classes, which the layers can do without."""
        if name != "Cache":
            raise AttributeError(f"module 'floatx.torch' has no attribute {name!r}")
        from ._cache import Cache

        return Cache


__all__ = [
    "Cache",
    "Embedding",
    "EmbeddingBag",
    "Linear",
    "Tables",
    "load_model",
    "load_tokenizer",
    "quantize_",
]
