"""The verb that encodes, and a module for each family of formats that it can.

A module has `encode(x, format, *, threads, check, **options) -> Values`. `x` is usually of a dense
format, so kernels read any dtype and strides through a reader. The function's keyword arguments are
the options that its family takes; `quantize` refuses all others.
"""
