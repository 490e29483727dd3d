"""Fused rows in NumPy. test_rowwise.py holds both directions against PyTorch and FBGEMM."""

import numpy as np

import floatx as fx
from oracles import Sample
from oracles.element import fused_multiply_add

BITS = {"rowwise8": 8, "rowwise4": 4, "rowwise2": 2}
FBGEMM_BITS = {"fbgemm8": 8, "fbgemm4": 4, "fbgemm2": 2}


def number_dtype(bits, fbgemm=False):
    return np.dtype(np.float32 if bits == 8 and not fbgemm else np.float16)


def pack(codes, scale, bias, bits, fbgemm=False):
    fields = codes.astype(np.uint8).reshape(len(codes), -1, 8 // bits)
    packed = (fields << np.arange(0, 8, bits, np.uint8)).sum(-1, np.uint8)
    numbers = np.hstack([scale, bias]).astype(number_dtype(bits, fbgemm)).view(np.uint8)
    return np.hstack([numbers, packed] if fbgemm else [packed, numbers])


def decode(data, bits, fbgemm=False):
    data = np.roll(data, -4, 1) if fbgemm else data
    split = data.shape[1] - 2 * number_dtype(bits, fbgemm).itemsize
    codes = data[:, :split, None] >> np.arange(0, 8, bits, np.uint8) & 2**bits - 1
    numbers = data[:, split:].copy().view(number_dtype(bits, fbgemm))
    with np.errstate(all="ignore"):
        return fused_multiply_add(codes.reshape(len(data), -1), numbers[:, :1], numbers[:, 1:])


def encode(x, bits, fbgemm=False):
    """Of a float32 matrix. Where a row's least value is zero, -0 counts as less than +0."""
    top = np.float32(2**bits - 1)
    least, greatest = x.min(1, keepdims=True), x.max(1, keepdims=True)
    least = np.where(np.signbit(x).any(1, keepdims=True), -abs(least), least)
    if bits == 8 and not fbgemm:
        bias, span = least, abs(greatest - least)
        scale, factor = span / top, top / (span + np.float32(1e-8))
    else:
        bias = least.astype(np.float16).astype(np.float32)
        scale = ((greatest - bias) / top).astype(np.float16).astype(np.float32)
        scale[scale == 0] = 1
        factor = 1 / scale
    return pack(np.rint((x - bias) * factor).clip(0, top), scale, bias, bits, fbgemm)


def sample(format, rows, cols, rng):
    """Half of the scales and biases are ordinary, and half are any bits at all."""
    bits, fbgemm = int(format.bits), format.name in FBGEMM_BITS
    dtype = number_dtype(bits, fbgemm)
    anything = rng.integers(0, 256, (rows, 2 * dtype.itemsize), np.uint8).view(dtype)
    ordinary = rng.normal(size=(rows, 2)).astype(dtype)
    numbers = np.where(rng.random((rows, 1)) < 0.5, ordinary, anything)
    data = pack(
        rng.integers(0, 2**bits, (rows, cols)), numbers[:, :1], numbers[:, 1:], bits, fbgemm
    )
    return Sample(lambda place: fx.QArray(place(data), format.name), decode(data, bits, fbgemm))
