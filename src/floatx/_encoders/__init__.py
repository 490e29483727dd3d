"""One module for each family of formats that floatx can encode.

A module has `encode(x, format, *, threads, check, **options) -> QArray`. `x` is a QArray, usually
of a dense format, so kernels read any dtype and strides through a reader. The function's keyword
arguments are the options that its family takes; `quantize` refuses all others.
"""
