"""The variants of the checkpoint layouts that the harness does not draw, and their bands."""

import numpy as np
import pytest

import floatx as fx
from oracles.checkpoint import sample
from support import EMULATED, OUTPUTS, assert_same_bits, guarded, rounded

ROWS_OR_COLUMNS = ("packed_int", "awq")
VARIANTS = [
    *(("gptq", {"bits": b, "version": v}) for b in (2, 3, 4, 8) for v in (1, 2)),
    *(("gptq", {"bits": 4, "shuffled": True, "group_size": size}) for size in (1, 32)),
    *(("awq", {"group_size": size}) for size in (7, 128)),
    *(
        (name, {"signed": True, "interleaved": i})
        for name in ROWS_OR_COLUMNS
        for i in (False, True)
    ),
    ("packed_int", {"signed": True, "bits": 8}),
    *(("packed_int", {"bits": bits}) for bits in range(1, 9)),
    *(("packed_int", {"shuffled": True, "group_size": size}) for size in (1, 32)),
    *(("packed_int", {"biased": True, "bits": b, "group_size": 32}) for b in (3, 8)),
    ("packed_int", {"biased": True, "group_size": 7}),
    *(("bnb4", {"group_size": size, "nested": n}) for size in (7, 64) for n in (False, True)),
    ("bnb8", {}),
    ("mxfp4_transposed", {}),
    ("nvfp4_transposed", {}),
]


@pytest.mark.parametrize(("name", "variant"), VARIANTS, ids=str)
def test_variants(isa, name, variant, rng):
    for rows, cols in [(37, 301)] if EMULATED else [(16, 1), (37, 301), (160, 544)]:
        case = sample(fx.formats()[name], rows, cols, rng, **variant)
        q, picked = case.build(guarded), rng.integers(0, rows, 5)
        for dtype in OUTPUTS:
            expected = rounded(case.expected, dtype)
            assert_same_bits(fx.dequantize(q, out=guarded(np.zeros_like(expected))), expected)
        assert_same_bits(fx.get_rows(q, picked), case.expected[picked])
        assert_same_bits(np.asarray(q[5:-3]), case.expected[5:-3])
        assert_same_bits(np.asarray(fx.repack(q)), case.expected)


@pytest.mark.parametrize("name", ["gptq", "awq", "mxfp4_transposed"])
def test_threads_share_the_bands(isa, name, rng):
    case = sample(fx.formats()[name], 520, 1024, rng)
    assert_same_bits(fx.dequantize(case.q[3:], threads=3), case.expected[3:])


@pytest.mark.parametrize(
    "key", [np.s_[:], np.s_[1], np.s_[::-1, 7:150], np.s_[:, 33], np.s_[2, 5], np.s_[1:, ::3]]
)
@pytest.mark.parametrize("name", ["mxfp4_transposed", "nvfp4_transposed", "packed_int"])
def test_views_of_stacked_experts(isa, name, key, rng):
    case = sample(fx.formats()[name], 160, 48, rng, biased=name == "packed_int", experts=(3,))
    assert_same_bits(np.asarray(case.q[key]), case.expected[key])


@pytest.mark.parametrize("name", [n for n, f in fx.formats().items() if f.family == "checkpoint"])
def test_only_load_builds_them(name):
    with pytest.raises(ValueError, match="floatx.load"):
        fx.QArray(np.zeros((8, 8), np.uint8), name)
