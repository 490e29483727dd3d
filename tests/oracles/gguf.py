"""GGUF blocks of random bytes, decoded by the `gguf` package.

For the types that it lacks, the formulas below stand in; test_gguf.py holds them to the golden
vectors.
"""

import gguf
import numpy as np

import floatx as fx
from floatx._registry.formats import REGISTRY
from oracles import Sample

T2 = np.array([-31, -13, 1, 17])
T3 = np.array([-63, -40, -23, -10, 1, 13, 28, 47])
T4 = np.array(gguf.quants.IQ4_NL.kvalues)
T5 = np.array([-126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
               -1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121])  # fmt: skip
PAIRS = np.array(list(map(int, "0205101315172122242526303435374243444546515253545560626466677275")))


def package_type(name):
    """The member of the `gguf` package's enumeration, if that package can decode the type."""
    member = getattr(gguf.GGMLQuantizationType, name.removeprefix("gguf_").upper(), None)
    return member if member in gguf.quants._type_traits else None


def decode(name, data):
    format = REGISTRY[name]
    with np.errstate(all="ignore"):
        if member := package_type(name):
            return gguf.dequantize(data, member)
        prefix = format.row_extra_bytes
        blocks = data[:, prefix:].reshape(len(data), -1, format.block_bytes)
        head = np.ascontiguousarray(data[:, None, :prefix] if prefix else blocks[..., :4])
        d = head.view("<f4" if prefix == 4 or name == "q8_k" else "<f2")[..., :1].astype(np.float32)
        s, level = _scale_and_level(name, blocks.astype(np.int64), np.arange(format.block))
        values = d * np.asarray(s, np.float32) * np.asarray(level, np.float32)
        return values.reshape(len(data), -1)


def sample(format, rows, cols, rng):
    data = rng.integers(0, 256, (rows, format.row_bytes(cols)), np.uint8)
    return Sample(lambda place: fx.QArray(place(data), format.name), decode(format.name, data))


def _scale_and_level(name, b, i):
    g, h, u = i // 16, i // 32, i // 8

    def f(offset, w, n, k):
        return b[..., offset + k // (n * 8 // w) * n + k % n] >> w * (k // n % (8 // w)) & 2**w - 1

    def bit(offset, k):
        return f(offset, 1, 1, k)

    def int8(offset):
        return (b[..., offset] ^ 128) - 128

    def generated(index, group):
        powers = np.array([pow(0xCBAC1FED, int(j) + 1, 2**32) for j in i % group])
        return sum((index + 4096) * powers >> shift & 63 for shift in (0, 8, 16, 24)) - 126

    match name:
        case "q1_0":
            return 1, 2 * bit(2, i) - 1
        case "q2_0":
            return 1, f(2, 2, 1, i) - 1
        case "q6_0":
            return 1, f(10, 4, 16, i) + 16 * (b[..., 2 + i % 8] >> 4 * (u % 2) + 2 * g & 3) - 32
        case "q8_1" | "q8_k":
            return 1, int8(4 + i)
        case "iq2_k":
            return f(4, 4, 1, g) - 8, T2[f(12, 2, 32, i)] + 5 * bit(2, g)
        case "iq3_k":
            s = (2 * f(6, 4, 1, g) + 1) * (1 - 2 * bit(4, g))
            return s, T3[f(14, 2, 32, i) + 4 * f(78, 1, 32, i)] + 4 * bit(2, g)
        case "iq4_k":
            return f(8, 4, 1, g) + 16 * f(4, 2, 1, g) - 32, T4[f(16, 4, 16, i)] + 4 * bit(2, g)
        case "iq5_k":
            s = f(8, 4, 1, g) + 16 * f(4, 2, 1, g) - 32
            return s, T5[f(16, 4, 32, i) + 16 * f(144, 1, 32, i)] + 2 * bit(2, g)
        case "iq6_k":
            q = (f(20, 4, 32, i) + 16 * f(148, 2, 32, i)).astype(np.float32)
            cubic = -127 + q * (6.2568 + q * (-0.11218 + q * 0.0011972))
            return int8(4 + g), cubic + bit(2, g).astype(np.float32)
        case "iq2_ks":
            return f(2, 4, 1, h) + 16 * bit(1, h) - 16, T2[f(6, 2, 32, i)] + 5 * bit(0, h)
        case "iq3_ks":
            s = f(2, 4, 4, h) + 16 * bit(0, h) - 16
            return s, T3[f(6, 2, 32, i) + 4 * f(70, 1, 32, i)] + 4 * bit(1, h)
        case "iq4_ks":
            return (b[..., h] & 254) - 127, T4[f(8, 4, 16, i)] + 4 * (b[..., h] & 1)
        case "iq5_ks":
            level = T5[f(8, 4, 32, i) + 16 * f(136, 1, 32, i)] + 2 * (b[..., h] & 1)
            return (b[..., h] & 254) - 127, level
        case "iq4_kss":
            words = b.astype(np.uint8).view("<u2")
            scales = np.packbits(words & 1, axis=-1, bitorder="little")
            codes = ((words & 0xFFFE) ^ (words >> 1)).view(np.uint8)
            return _scale_and_level("iq4_ks", np.concatenate([scales, codes], -1).astype(int), i)
        case "iq2_kl":
            pair = f(6, 4, 16, i // 2) + 16 * f(70, 1, 16, i // 2)
            return f(2, 4, 4, h) + 16 * f(0, 2, 1, h) - 32, T3[PAIRS[2 * pair + i % 2]]
        case "iq1_kt":
            index = b[..., 8 + u] + 256 * f(40, 4, 16, u) + 4096 * (b[..., h] >> 4 + u % 4 & 1)
            return T4[b[..., h] & 15], generated(index, 8)
        case "iq2_kt":
            return T4[f(0, 4, 4, h)], generated(b[..., 4 + 2 * u] + 256 * b[..., 5 + 2 * u], 8)
        case "iq3_kt":
            level = abs(generated(b[..., 4 + 2 * u] + 256 * b[..., 5 + 2 * u], 8))
            return f(0, 4, 4, h), level * (1.0 - 2 * f(68, 1, 32, i))
        case "iq4_kt":
            u, w = i // 4, b.astype(np.uint8).view("<u4")[..., h].astype(int)
            index = b[..., 32 + u] + 256 * f(96, 4, 32, u) + 4096 * (w >> 8 + 3 * (u % 8) & 7)
            return ((w & 255) >> 1) - 64, generated(index + 32768 * (w & 1), 4)
    raise LookupError(f"no oracle for {name}")
