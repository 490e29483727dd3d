"""Language models on both sides: as transformers has them, and as llama.cpp does.

A family is a table (families.py), which the other modules read in either direction. They give lazy
tensors, metadata and the bytes of small files, and write nothing.
"""

from .folder_model import as_folder
from .gguf_model import FILES, Amendments, GgufModel, as_gguf, describe, gguf_tensors
from .outline import Outline, outline

__all__ = [
    "FILES",
    "Amendments",
    "GgufModel",
    "Outline",
    "as_folder",
    "as_gguf",
    "describe",
    "gguf_tensors",
    "outline",
]
