"""Checkpoint layouts. Each draws its codes and scales first, computes with NumPy, and then packs.

The libraries that own these layouts speak through the fixtures of tests/checkpoint.
"""

import math

import ml_dtypes
import numpy as np

from floatx._qarray.qarray import wrap
from floatx._qarray.values import rebuild
from oracles import Sample
from oracles.element import code_values, random_codes, random_scales
from support import OUTPUTS


def stream(fields, bits):
    """Each row of `fields` as 32-bit words, filled from the lowest bit up."""
    spread = (fields[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1).astype(np.uint8)
    padded = np.pad(spread, ((0, 0), (0, -spread.shape[1] % 32)))
    return np.packbits(padded, axis=1, bitorder="little").copy().view(np.int32)


def _packed(format, data, expected, **parts):
    def build(place):
        placed = {k: place(v) if isinstance(v, np.ndarray) else v for k, v in parts.items()}
        return wrap(rebuild(place(data), format, shape=expected.shape, **placed))

    return Sample(build, expected)


def _grouped(rows, cols, rng, bits, group_size, shuffled):
    """Codes, zero points, scales, how the groups are told, and the values. Outputs come first."""
    group_size = group_size or int(rng.choice([5, 16, 24, 128, cols]))
    groups = np.arange(cols, dtype=np.int32) // group_size
    codes = rng.integers(0, 2**bits, (rows, cols))
    zeros = rng.integers(0, 2**bits, (rows, groups[-1] + 1))
    scale = random_scales(zeros.shape, rng).astype(OUTPUTS[rng.choice(list(OUTPUTS))])
    if shuffled:
        rng.shuffle(groups)
    values = (codes - zeros[:, groups]).astype(np.float32) * scale.astype(np.float32)[:, groups]
    told = {"groups": groups} if shuffled else {"group_size": group_size}
    return codes, zeros, scale, told, values


def gptq(rows, cols, rng, bits=4, version=2, group_size=None, shuffled=False):
    codes, zeros, scale, told, values = _grouped(rows, cols, rng, bits, group_size, shuffled)
    if version == 2:
        zeros = stream(zeros.T, bits)
    elif bits == 3:
        zeros = stream((zeros.T - 1) % 8, bits)
    else:
        zeros = stream(zeros.T, bits) - stream(np.ones((1, 32 // bits), int), bits)
    data = stream(codes, bits).T.copy()
    parts = {"scale": scale.T.copy(), "zeros": zeros, "bits": bits, "version": version}
    return _packed("gptq", data, values, **parts, **told)


def _quark_stream(fields, bits, signed, interleaved):
    if signed:
        fields = (fields - 2 ** (bits - 1)) % 2**bits
    if interleaved:
        eights = np.pad(fields, ((0, 0), (0, -fields.shape[1] % 8))).reshape(len(fields), -1, 8)
        fields = eights[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(len(fields), -1)
    return stream(fields, bits)


def awq(rows, cols, rng, group_size=None, **style):
    def packed(fields):
        return _quark_stream(fields.T, 4, style.get("signed"), style.get("interleaved", True))

    codes, zeros, scale, told, values = _grouped(rows, cols, rng, 4, group_size, False)
    parts = {"scale": scale.T.copy(), "zeros": packed(zeros)}
    return _packed("awq", packed(codes), values, **parts, **told, **style)


def packed_int(rows, cols, rng, bits=4, group_size=None, shuffled=False, **style):
    def packed(fields):
        return _quark_stream(fields, bits, style.get("signed"), style.get("interleaved"))

    codes, zeros, scale, told, values = _grouped(rows, cols, rng, bits, group_size, shuffled)
    parts = {"scale": scale, "zeros": packed(zeros.T).T.copy(), "bits": bits}
    return _packed("packed_int", packed(codes), values, **parts, **told, **style)


def affine(rows, cols, rng, bits=4, group_size=None, experts=()):
    """A `packed_int` with biases for zero points, as MLX has it. float64 holds each sum exactly."""
    codes, _, _, told, _ = _grouped(math.prod(experts) * rows, cols, rng, bits, group_size, False)
    groups = np.arange(cols) // told["group_size"]
    scale, bias = rng.normal(size=(2, *experts, rows, groups[-1] + 1)).astype(np.float16)
    data, codes = (a.reshape(*experts, rows, -1) for a in (stream(codes, bits), codes))
    values = codes * scale.astype(np.float64)[..., groups] + bias[..., groups]
    parts = {"scale": scale, "bias": bias, "bits": bits}
    return _packed("packed_int", data, values.astype(np.float32), **parts, **told)


def bnb4(rows, cols, rng, group_size=64, nested=False):
    codes, levels = rng.integers(0, 16, rows * cols), rng.normal(size=16).astype(np.float32)
    blocks = np.arange(codes.size) // group_size
    scale = absmax = random_scales(blocks[-1] + 1, rng)
    parts = {"levels": levels, "group_size": group_size}
    if nested:
        scale, nests = rng.integers(0, 256, absmax.size, np.uint8), np.arange(absmax.size) // 3
        table, outer = (rng.normal(size=n).astype(np.float32) for n in (256, nests[-1] + 1))
        absmax = table[scale] * outer[nests] + np.float32(0.1)
        parts |= {"nested_levels": table, "nested_scale": outer}
        parts |= {"nested_group_size": 3, "nested_offset": 0.1}
    high, low = np.pad(codes, (0, codes.size % 2)).reshape(-1, 2).T
    values = (levels[codes] * absmax[blocks]).reshape(rows, cols)
    return _packed("bnb4", (high << 4 | low).astype(np.uint8), values, scale=scale, **parts)


def bnb8(rows, cols, rng):
    codes, scale = rng.integers(-128, 128, (rows, cols), np.int8), random_scales(rows, rng)
    return _packed("bnb8", codes, codes * scale[:, None] * np.float32(1 / 127), scale=scale)


def mxfp4_transposed(rows, cols, rng, experts=()):
    height = -(-rows // 32) * 32
    data = random_codes("float4_e2m1fn_x2", (*experts, cols, height), rng)
    scale = abs(random_scales((*experts, cols, height // 32), rng)).view(np.uint32) >> 23
    scale = scale.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
    values = code_values(data, "float4_e2m1fn_x2") * scale.astype(np.float32).repeat(32, -1)
    whole = _packed("mxfp4_transposed", data, values.swapaxes(-1, -2).copy(), scale=scale)
    last = np.s_[..., height - rows :, :]
    return Sample(lambda place: whole.build(place)[last], whole.expected[last])


def nvfp4_transposed(rows, cols, rng, experts=()):
    height = -(-rows // 16) * 16
    data = random_codes("float4_e2m1fn_x2", (*experts, cols, height), rng)
    scale = rng.integers(0, 127, (*experts, cols, height // 16), np.uint8)
    scale, global_scale = scale.view(ml_dtypes.float8_e4m3fn), rng.random(1, np.float32)
    factors = (scale.astype(np.float32) * global_scale).repeat(16, -1)
    values = code_values(data, "float4_e2m1fn_x2") * factors
    data, scale, values = (a.swapaxes(-1, -2).copy() for a in (data, scale, values))
    whole = _packed("nvfp4_transposed", data, values, scale=scale, global_scale=global_scale)
    last = np.s_[..., height - rows :, :]
    return Sample(lambda place: whole.build(place)[last], whole.expected[last])


def sample(format, rows, cols, rng, biased=False, **variant):
    with np.errstate(all="ignore"):
        return globals()["affine" if biased else format.name](rows, cols, rng, **variant)
