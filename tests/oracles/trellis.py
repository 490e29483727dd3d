"""Trellis formats in NumPy. Unlike the kernels, the search keeps decisions, not costs."""

import numpy as np

import floatx as fx
from oracles import Sample

SIGNS = "59036ae44959f842bb3bc6a4a950f249 90eeac16dc8f623f7a35a5b76265a5be"
_sign_bits = np.unpackbits(np.frombuffer(bytes.fromhex(SIGNS), np.uint8), bitorder="little")
A, B = np.where(_sign_bits, -1, 1).astype(np.float32).reshape(2, 128)
R = np.float32(128**-0.5)


def hadamard(v):
    for h in (1, 2, 4, 8, 16, 32, 64):
        low, high = np.moveaxis(v.reshape(-1, 2, h), 1, 0)
        v = np.stack([low + high, low - high], 1)
    return v.reshape(-1, 128)


def rotate(x):
    return (B * (hadamard(A * x.reshape(-1, 128)) * R)).reshape(x.shape)


def unrotate(y):
    return (A * (hadamard(B * y.reshape(-1, 128)) * R)).reshape(y.shape)


def length(groups):
    a, b, c, d = np.moveaxis(np.square(groups).reshape(-1, 4, 32), 1, 0)
    lanes = a + b + c + d
    for h in (16, 8, 4, 2, 1):
        lanes = lanes + lanes[:, np.arange(32) ^ h]
    return np.sqrt(lanes[:, :1])


def whiten(x):
    groups = x.reshape(-1, 128)
    n = length(groups)
    with np.errstate(all="ignore"):
        return rotate(groups * np.where(n > np.float32(1e-10), 1 / n, 0)).reshape(x.shape)


def new_bits(levels):
    return {512: 3, 256: 2}[len(levels)]


def search(y, levels, extend):
    """The states of the cheapest path through each group."""
    k, every = new_bits(levels), np.arange(len(y))
    survivors, decisions = np.zeros((len(y), 64), y.dtype), []
    for t in range(128):
        costs = extend(y[:, t, None] - levels, np.tile(survivors, 2**k))
        branches = costs.reshape(-1, 64, 2**k)
        survivors = branches.min(2)
        decisions.append(branches.argmin(2))
    states = [costs.argmin(1)]
    for decision in decisions[-2::-1]:
        survivor = states[-1] % 64
        states.append(survivor * 2**k + decision[every, survivor])
    return np.stack(states[::-1], 1)


def unfused(error, cost):
    return error * error + cost


def fused(error, cost):
    """A float32 fused multiply-add. The square is exact in float64, and the sum is rounded to odd,
    so that rounding it again is as good as rounding once."""
    square, cost = np.square(error, dtype=np.float64), cost.astype(np.float64)
    total = square + cost
    lost = np.minimum(square, cost) - (total - np.maximum(square, cost))
    return (total.view(np.int64) - (lost < 0) | (lost != 0)).view(np.float64).astype(np.float32)


def encode(x, levels, alpha=1.0, dtype=np.float32, extend=unfused):
    k, groups = new_bits(levels), x.astype(np.float32).astype(dtype).reshape(-1, 128)
    states = search(whiten(groups), levels, extend)
    n, m = length(groups), length(levels[states].astype(dtype))
    with np.errstate(all="ignore"):
        d = np.float32(alpha) * np.where(m > np.float32(1e-10), n / m, n)
    head = states[:, :1] >> np.arange(6) & 1
    tail = (states[..., None] >> np.arange(6, 6 + k) & 1).reshape(len(states), -1)
    string = np.packbits(np.hstack([head, tail, np.zeros((len(head), 10), int)]), 1, "little")
    blocks = np.hstack([d.astype(np.float32).astype("<f2").view(np.uint8), string])
    return blocks.reshape(*x.shape[:-1], -1)


def decode_rotated(data, levels):
    k = new_bits(levels)
    blocks = data.reshape(-1, 4 + 16 * k)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    states = bits[:, k * np.arange(128)[:, None] + np.arange(k + 6)] @ 2 ** np.arange(k + 6)
    d = blocks[:, :2].copy().view("<f2").astype(np.float32)
    return (levels[states] * d).reshape(*data.shape[:-1], -1)


def decode(data, levels):
    with np.errstate(invalid="ignore"):
        return unrotate(decode_rotated(data, levels))


def random_levels(bits, rng):
    return (rng.normal(size=64 << bits) * R).astype(np.float32)


def sample(format, rows, cols, rng):
    bits = int(format.bits)
    data = rng.integers(0, 256, (rows, cols // 128 * (4 + 16 * bits)), np.uint8)
    given = random_levels(bits, rng) if format.name.startswith("turbo") else None
    levels = fx.tcq.default_codebook(format).levels if given is None else given
    return Sample(
        lambda place: fx.QArray(place(data), format.name, codebook=given), decode(data, levels)
    )
