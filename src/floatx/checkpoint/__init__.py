"""Checkpoints: reading, saving, comparing and converting them."""
