"""Decoding GGUF blocks to float32, against filling the output, ggml and the gguf package."""

from collections.abc import Iterator
from functools import partial

import gguf
import numpy as np

import floatx as fx

from . import ggml
from .blocks import matrix
from .harness import Result, assert_same_bits, race

SHAPE = (4096, 4096)
AGAINST_GGML = {"q4_0": 1, "q8_0": 1, "q4_k": 1, "q6_k": 4, "iq2_xxs": 12, "iq3_xxs": 12}
TYPES = [name for name, format in fx.formats().items() if format.family == "gguf"]


def decode() -> Iterator[Result]:
    out = np.zeros(SHAPE, np.float32)
    for name in TYPES:
        data = matrix(name, SHAPE)
        expected = fx.dequantize(data, name)
        contenders = {
            "floatx": partial(fx.dequantize, fx.QArray(data, name), out=out, threads=1),
            "fill": partial(out.fill, 1.5),
        }
        if theirs := ggml.decoder(name, data, out):
            theirs()
            assert_same_bits(expected, out)
            contenders["ggml"] = theirs
        speeds = race(out.size, contenders, 5)

        targets = {"fill": 0.3 if name.endswith("_kt") else 0.7}
        if name in AGAINST_GGML:
            targets["ggml"] = AGAINST_GGML[name]
            package = partial(gguf.dequantize, data, gguf.GGMLQuantizationType[name.upper()])
            assert_same_bits(expected, package())
            speeds |= race(out.size, {"gguf": package}, 1)
        yield Result(name, speeds, targets)


CASES = (decode,)
