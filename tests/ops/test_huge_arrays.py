"""Positions beyond 2^31 and 2^32. The inputs are untouched pages but for their last rows."""

import numpy as np
import pytest

import floatx as fx
from oracles import sample
from support import assert_same_bits

COLS = 4096


@pytest.mark.parametrize("name", ["float8_e4m3fn", "q4_k", "iq4_ks", "tcq3", "rowwise8"])
def test_rows_beyond_4_gib(name, rng):
    last = sample(name, 2, COLS, rng).q
    last = fx.QArray(last.data.view(np.uint8), name, codebook=last.codebook)
    n_rows = 2**32 // last.data.shape[1] + 5
    data = np.zeros((n_rows, last.data.shape[1]), np.uint8)
    data[-2:] = last.data
    q, expected = fx.QArray(data, name, codebook=last.codebook), fx.dequantize(last)
    assert_same_bits(fx.get_rows(q, [n_rows - 2, n_rows - 1]), expected)
    assert_same_bits(fx.dequantize(q[-2:]), expected)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "q4_0"])
def test_linear_over_more_than_2_to_the_31_weights(name, rng):
    options = {"scale": 0.5} if name == "float8_e4m3fn" else {}
    last, x = fx.quantize(rng.normal(size=(2, COLS)), name, **options), rng.normal(size=COLS)
    data = np.zeros((2**31 // COLS + 5, last.data.shape[1]), np.uint8)
    data[-2:] = last.data
    product = fx.linear(x, fx.QArray(data, name, **options), activations="int8")
    assert not product[:-2].any()
    np.testing.assert_allclose(product[-2:], fx.linear(x, last, activations="int8"), rtol=1e-4)


def test_one_row_of_more_than_2_to_the_31_values():
    n = 2**31 + 1024
    x = np.zeros(n, np.float16)
    x[[2**31 - 1, 2**31, n - 1]] = 1, -2, 3
    q = fx.quantize(x, "mxfp4")
    decoded = fx.dequantize(q, out=x)
    assert decoded[[2**31 - 1, 2**31, n - 1]].tolist() == [1, -2, 3]
    assert np.count_nonzero(decoded.view(np.uint64)) == 3
    x[n - 2] = np.nan
    with pytest.raises(ValueError, match=rf"x\[{n - 2}\] is nan"):
        fx.quantize(x, "mxfp4")
