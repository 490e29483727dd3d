"""Attention, and the cache that feeds it."""
