"""Tokenizers: from a folder's files to GGUF's metadata, and back."""
