"""Judges checkpoints: what one is, whether llama.cpp loads it, and how far it is from another."""
