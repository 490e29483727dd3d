"""A package for each verb: its kernels, and the functions that launch them."""
