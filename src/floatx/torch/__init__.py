"""PyTorch's layers, and transformers' models, with weights that stay packed."""

from ._layers import Embedding, EmbeddingBag, Linear
from ._loading import load_model, load_tokenizer
from ._quantize import quantize_

__all__ = ["Embedding", "EmbeddingBag", "Linear", "load_model", "load_tokenizer", "quantize_"]
