"""Encoding GGUF blocks, against the `gguf` package and the error of upstream's encoders."""

import json
import zlib
from functools import cache

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import floatx as fx
from oracles.gguf import decode, package_type
from support import DATA, EMULATED, assert_same_bits, guarded, misaligned

UPSTREAM_ERROR = json.loads((DATA / "encoding" / "upstream_error.json").read_text())
TYPES = list(UPSTREAM_ERROR)
DIRECT = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
LARGE_GRIDS = ["iq1_s", "iq1_m", "iq2_xs", "iq2_s", "iq3_s"]
GRIDS = ["iq2_xxs", "iq3_xxs", *LARGE_GRIDS]
NEVER_ZERO = ["iq3_k", *GRIDS]  # but for a whole block
CONSTANT_ERROR = {"iq2_xxs": 0.8, "iq3_xxs": 0.8, "iq3_s": 0.8, "iq1_s": 0.1}
every_type = pytest.mark.parametrize("name", TYPES)


@cache
def real_weights(matrix="weights"):
    vectors = np.load(DATA / "encoding" / ("weights.npz" if matrix == "weights" else "untuned.npz"))
    return vectors[matrix].astype(np.float32), vectors["importance"]


def encoded(x, name, importance=None, **options):
    return fx.quantize(x, name, importance=importance, **options).data


def error(x, name, importance=None):
    """Relative, weighted by the importance, and decoded by the oracle."""
    x64, w = x.astype(np.float64), 1 if importance is None else importance
    y = decode(name, encoded(x, name, importance))
    return np.sqrt((w * (x64 - y) ** 2).sum() / (w * x64**2).sum())


def awkward_blocks(rng, rows):
    """Rows of 256 of many sizes: with ties, of one sign, sparse, with outliers."""
    x = rng.standard_t(3, (rows, 256)).clip(-30, 30)
    x[1::5] = np.round(x[1::5] * 2)
    x[2::5] = abs(x[2::5]) * rng.choice([-1, 1], (len(x[2::5]), 1)) + rng.integers(0, 3)
    x[3::5] *= rng.random(x[3::5].shape) < 0.05
    x[4::5] *= np.repeat(10.0 ** rng.integers(-12, 1, 16), 16)
    return (x * 2.0 ** rng.integers(-32, 9, (rows, 1))).astype(np.float32)


def test_the_registry_tells_which_types_encode():
    formats = [f for f in fx.formats().values() if f.family == "gguf"]
    assert {f.name for f in formats if "quantize" in f.verbs} == set(TYPES)
    with pytest.raises(ValueError, match="decodes iq1_kt but does not encode it"):
        fx.quantize(np.zeros(256, np.float32), "iq1_kt")


@pytest.mark.parametrize("name", DIRECT)
def test_without_importance_the_bytes_are_the_gguf_packages(isa, name, rng):
    steps = rng.integers(-254, 255, (40, 256)) / 2  # on and beside every tie
    steps[:, ::32] = rng.choice([-128, -127, 127, 128], (40, 8))
    ties = (steps.astype(np.float32).view(np.int32) + rng.integers(0, 2, steps.shape)).astype("i4")
    constants = np.repeat(np.float32([0, -0.0, 0.3, -0.3, 1e-30, 65504, -65504, 1]), 32)[None]
    awkward = awkward_blocks(rng, 200) + np.float32(0)  # NumPy's minimum of 0 and -0 is either
    for x in (real_weights()[0][:32], awkward, ties.view(np.float32), constants):
        assert_same_bits(encoded(x, name), gguf.quantize(x, package_type(name)))


@pytest.mark.skipif(EMULATED, reason="the bytes are those of the scalar code, as tested below")
@pytest.mark.parametrize("matrix", ["weights", "minilm", "heavy_tails"])
@every_type
def test_error_is_below_upstreams(name, matrix):
    x, importance = real_weights(matrix)
    upstream = UPSTREAM_ERROR[name][matrix]
    assert error(x, name, importance) < upstream["weighted"] * (0.97 if name in GRIDS else 1)
    if name not in DIRECT and upstream["plain"]:  # ggml refuses some types without importance
        assert error(x, name) < upstream["plain"]


@pytest.mark.parametrize(("name", "ggml"), [("q2_k", 0.1743), ("q4_k", 0.04095), ("q5_k", 0.01994)])
def test_values_of_one_sign_need_no_negative_minimum(name, ggml):
    x, importance = real_weights()
    assert error(abs(x[:16]), name, importance) < 0.95 * ggml


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k"])
def test_ternary_weights_survive(name, rng):
    assert error(rng.integers(-1, 2, (8, 512)).astype(np.float32), name, rng.random(512)) < 0.02


def alphabet(name):
    """All that eight values can decode to at a scale of one, from the `gguf` package's grid.

    Where signs are stored, these are magnitudes. IQ3's are for four values.
    """
    quant = getattr(gguf.quants, name.upper())
    quant.init_grid()
    grid = quant.grid[0, 0].astype(np.float64)
    return np.vstack([grid - 0.125, grid + 0.125]) if "iq1" in name else grid


@pytest.mark.parametrize("name", LARGE_GRIDS)
def test_no_entry_of_the_grid_is_nearer(isa, name, rng):
    x, w = rng.standard_t(4, (2, 256)).astype(np.float32), rng.lognormal(0, 1, 256)
    levels, sub_block = alphabet(name), 32 if name in ("iq1_s", "iq3_s") else 16
    n = levels.shape[1]
    decoded = decode(name, encoded(x, name, w))
    parts = (np.broadcast_to(a, x.shape).reshape(-1, sub_block // n, n) for a in (x, decoded, w))
    for values, ours, weights in zip(*parts, strict=True):
        signed = "iq1" in name
        scale, found = scale_and_entries(ours if signed else abs(ours), levels)
        same_lift = np.split(levels, 2)[found[0] // 2048] if name == "iq1_s" else levels
        for v, y, k in zip(values, ours, weights, strict=True):
            costs = np.square((v if signed else abs(v)) - scale * same_lift) @ k
            if name == "iq2_xs" and (v < 0).sum() % 2:
                costs += (4 * k * abs(v) * scale * levels).min(1)
            assert np.square(v - y) @ k == pytest.approx(costs.min(), rel=1e-3)


def scale_and_entries(decoded, levels):
    """The least scale at which each row of `decoded` is a row of `levels`, and those rows."""
    for scale in np.sort(abs(decoded[0, 0]) / np.unique(abs(levels))):
        same = (abs(decoded[:, None] - scale * levels) < 1e-4 * scale).all(2)
        if same.any(1).all():
            return scale, same.argmax(1)
    raise AssertionError("not entries of the grid")


@pytest.mark.parametrize("name", LARGE_GRIDS)
def test_an_outlier_is_kept_if_it_matters_and_else_does_no_harm(name, rng):
    x, importance = rng.standard_normal((64, 256), np.float32), np.ones(256)
    usual = error(x, name)
    x[:, 77] = rng.choice([-40, 40], 64)
    y = decode(name, encoded(x, name))
    assert (y[:, 77] / x[:, 77] > 0.3).all()
    assert error(x, name) < 0.8

    importance[77] = 0
    assert error(x, name, importance) < 1.3 * usual


@every_type
def test_same_bytes_as_the_scalar_code(isa, name, rng):
    x = awkward_blocks(rng, 5 if EMULATED else 35)
    importance = rng.lognormal(0, 4, x.shape) * (rng.random(x.shape) < 0.9)
    ours = [encoded(x, name), encoded(x, name, importance)]
    fx._cpu.force_isa("scalar")
    assert_same_bits(np.stack(ours), np.stack([encoded(x, name), encoded(x, name, importance)]))


@pytest.mark.parametrize(
    ("names", "checksum"),
    [([name for name in TYPES if name not in LARGE_GRIDS], 0x4C4BE412), (LARGE_GRIDS, 0x74046B5A)],
)
def test_same_bytes_on_every_architecture(isa, names, checksum):
    """The checksums were taken on x86-64. Take them again after any change to the search."""
    x, importance = real_weights("minilm")
    data = b"".join(encoded(x[:3], name, importance).tobytes() for name in names)
    assert zlib.crc32(data) == checksum


@pytest.mark.skipif(EMULATED, reason="large")
@every_type
def test_bytes_depend_on_neither_threads_nor_batching(name):
    x, importance = real_weights()
    whole = encoded(x, name, importance, threads=1)
    assert_same_bits(encoded(x, name, importance, threads=3), whole)
    assert_same_bits(encoded(x[77], name, importance), whole[77])
    one_row = encoded(x.ravel(), name, np.tile(importance, len(x)), threads=2)
    assert_same_bits(one_row, whole.ravel())


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q3_k"])
def test_every_tail_stays_inside_its_buffers(isa, name, rng):
    block = fx.formats()[name].block
    x, w = rng.standard_normal((2, 17 * block)).astype(np.float16), rng.random(17 * block, "f4")
    whole = encoded(x, name, w).reshape(2, 17, -1)
    for n in (1, 5) if EMULATED else range(1, 18):
        for dtype, place in ((np.float32, guarded), (np.float16, guarded), ("f4", misaligned)):
            part = encoded(place(x[:, : n * block].astype(dtype)), name, place(w[: n * block]))
            assert_same_bits(part, whole[:, :n].reshape(2, -1))


@every_type
def test_zero_constant_and_tiny_blocks(name, rng):
    ramp = np.linspace(-1, 1, 256)
    for importance in (None, rng.random(256)):
        for size in (0, 1e-45, 1e-40, 1e-20, 1e-9, 1e-7, 1e-5, 0.3, 6e4):
            x = (size * np.stack([0 * ramp, ramp**0, -(ramp**0), ramp])).astype(np.float32)
            y = decode(name, encoded(x, name, importance))
            assert not y[0].any()
            assert abs(y).max() <= 2 * size
            if size > 1e-3:  # below, float16 scales run out of digits
                np.testing.assert_allclose(y[1:3], x[1:3], rtol=CONSTANT_ERROR.get(name, 0.02))
                assert np.linalg.norm(y[3] - x[3]) < 0.4 * np.linalg.norm(x[3])


@every_type
def test_zero_importance_counts_as_equal(name, rng):
    x, importance = rng.standard_normal((2, 512), np.float32), rng.random(512)
    equal = encoded(x, name, np.ones(512))
    for same in (0, -0.0, 1e-44, 7, 3e38):
        assert_same_bits(encoded(x, name, np.full(512, same)), equal)
    if name not in DIRECT:
        assert_same_bits(encoded(x, name), equal)

    importance[:288] = 0  # a block, and a sub-block of the next
    data = encoded(x, name, importance)
    assert_same_bits(np.hsplit(data, 2)[0], np.hsplit(equal, 2)[0])
    errors = [np.linalg.norm((decode(name, d) - x)[:, 256:288]) for d in (data, equal)]
    assert errors[0] < 3 * errors[1]


@pytest.mark.skipif(EMULATED, reason="slow")
@given(
    name=st.sampled_from([t for t in TYPES if t not in NEVER_ZERO]),
    seed=st.integers(0, 2**32),
    spread=st.sampled_from([0, 1, 9]),
)
def test_no_block_is_worse_than_zeros(name, seed, spread):
    rng = np.random.default_rng(seed)
    x, w = awkward_blocks(rng, 15).astype(np.float64), rng.lognormal(0, spread, 256)
    x = x[abs(x).max(1) > 1e-4]
    y = decode(name, encoded(x, name, w)) if len(x) else x
    w = np.maximum(w, w.max() * 1e-6)
    assert ((w * (x - y) ** 2).sum(1) <= (w * x**2).sum(1) * 1.01).all()


@every_type
def test_large_values_are_encoded_well_or_refused(name, rng):
    x = rng.uniform(-1, 1, (1, 256)).astype(np.float32)
    for importance in (None, np.ones(256)):
        usual, refusals = error(x, name, importance), []
        for size in (*2.0 ** np.arange(15, 31, 4 if EMULATED else 0.5), 1e20, 3.4e38):
            try:
                assert error(x * np.float32(size), name, importance) < 1.5 * usual
            except ValueError as refusal:
                refusals.append(str(refusal))
        assert len(refusals) >= 2
        assert all(f"too large for {name}" in message for message in refusals)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in ("q4_0", "q5_1", "q4_k") for value in (np.nan, -np.inf)),
        ("iq2_xxs", np.inf),
        ("q4_0", 1e6),
        ("q4_1", -70000),
        ("q8_0", 9e6),
        ("q2_k", -1e6),
    ],
)
def test_unencodable_values_are_located(isa, name, value):
    x = np.ones((2, 3, 512), np.float32)
    x[1, 1, 270] = 60000
    x[1, 1, 277] = x[1, 2, 5] = value
    for source in (x, x.astype(ml_dtypes.bfloat16)):
        with pytest.raises(ValueError, match=rf"x\[1, 1, 277\] is .* {name}"):
            fx.quantize(source, name)
