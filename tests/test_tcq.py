"""The trellis formats' arguments, codebooks and training."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import floatx as fx
from floatx import tcq
from oracles import trellis
from support import assert_same_bits

# Stored data decodes to noise with any other levels. These never change.
FINGERPRINTS = {
    "tcq3": "919d2d6db4ace5f4183840f9b5618ff3aaa18c12caf2dfda2c08f42e1a625b3f",
    "tcq2": "957d181112d0e75076042f702b2e483a49a84305e0532240dcbf904ca41bcf25",
}


def decibels(x, name, codebook=None):
    error = np.asarray(fx.quantize(x, name, codebook=codebook), np.float64) - x
    return 10 * np.log10(np.square(x, dtype=np.float64).sum() / np.square(error).sum())


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_default_codebooks_are_frozen(name):
    assert tcq.default_codebook(name).fingerprint == FINGERPRINTS[name]
    assert fx.quantize(np.ones(128), name).codebook == tcq.default_codebook(name)


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_training_reproduces_the_default_codebooks(name):
    assert tcq.train(format=name).fingerprint == FINGERPRINTS[name]


@pytest.mark.parametrize(("name", "least"), [("tcq3", 17.5), ("tcq2", 11.5)])
def test_default_codebooks_on_gaussian_input(name, least, rng):
    assert decibels(rng.standard_normal((32768, 128), np.float32), name) >= least


def test_a_codebook_is_its_levels(rng):
    levels = trellis.random_levels(2, rng)
    codebook, same = tcq.Codebook(levels), tcq.Codebook(levels.astype(">f8"))
    assert codebook == same == tcq.Codebook(levels.tolist()) == pickle.loads(pickle.dumps(same))
    assert (hash(codebook), codebook.fingerprint, codebook.bits) == (
        hash(same),
        same.fingerprint,
        2,
    )
    assert_same_bits(codebook.levels, levels)

    levels[7] = np.nextafter(levels[7], 1)
    assert codebook == same != tcq.Codebook(levels)
    assert codebook.fingerprint != tcq.Codebook(levels).fingerprint
    with pytest.raises(ValueError, match="read-only"):
        codebook.levels[0] = 0


@pytest.mark.parametrize(
    ("levels", "error", "message"),
    [
        (np.zeros(500), ValueError, r"512 levels .* not shape \(500,\)"),
        (np.zeros((64, 8)), ValueError, r"not shape \(64, 8\)"),
        (bytes(2048), TypeError, "floats, not uint8"),
        ("levels.bin", TypeError, "not str"),
        (np.r_[np.zeros(255), np.nan], ValueError, r"levels\[255\] is nan"),
        (np.r_[1e30, np.zeros(255)], ValueError, r"levels\[0\] is 1e\+30"),
    ],
)
def test_bad_levels(levels, error, message):
    with pytest.raises(error, match=message):
        tcq.Codebook(levels)


@pytest.mark.parametrize("name", ["tcq3", "turbo3_tcq"])
def test_the_codebook_travels_with_the_data(name, rng, tmp_path):
    codebook = tcq.Codebook(trellis.random_levels(3, rng))
    q = fx.quantize(rng.normal(size=(4, 128)), name, codebook=codebook)
    expected = trellis.decode(q.data, codebook.levels)
    fx.save(tmp_path / "cache.safetensors", {"keys": q})
    for copy in (
        q[:],
        pickle.loads(pickle.dumps(q)),
        fx.load(tmp_path / "cache.safetensors")["keys"],
    ):
        assert (copy.format, copy.codebook) == (name, codebook)
        assert_same_bits(np.asarray(copy), expected)
    assert codebook.fingerprint[:12] in repr(q)


@pytest.mark.parametrize(("name", "n_bytes"), [("turbo3_tcq", 52), ("turbo2_tcq", 36)])
def test_upstreams_names_have_no_default_codebook(name, n_bytes):
    with pytest.raises(ValueError, match="needs codebook="):
        fx.dequantize(np.zeros(n_bytes, np.uint8), name)
    with pytest.raises(ValueError, match="needs codebook="):
        fx.quantize(np.ones(128), name)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"codebook": np.zeros(256)}, ValueError, "512 levels, not 256"),
        ({"alpha": 0}, ValueError, "between 0 and 10"),
        ({"alpha": np.nan}, ValueError, "between 0 and 10"),
        ({"alpha": 10.0}, ValueError, "between 0 and 10"),
        ({"alpha": "1"}, TypeError, "must be a number"),
        ({"accumulate": "float16"}, ValueError, "accumulate must be"),
        ({"block": 32}, TypeError, "no use for block="),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fx.quantize(np.ones(128), "tcq3", **options)


@pytest.mark.parametrize(
    "function", [lambda x: fx.quantize(x, "tcq3"), tcq.rotate, tcq.unrotate, tcq.whiten, tcq.train]
)
@pytest.mark.parametrize("shape", [(2, 192), (128, 64), ()])
def test_rows_are_whole_groups(function, shape):
    with pytest.raises(ValueError, match=f"multiple of 128 values, not {(1, *shape)[-1]}"):
        function(np.ones(shape))


@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (2, 0, 256)])
def test_empty_input(shape):
    q = fx.quantize(np.ones(shape), "tcq2")
    assert np.asarray(q).shape == tcq.decode_rotated(q).shape == shape
    assert tcq.whiten(np.ones(shape)).shape == shape


def test_alpha_scales_the_norm(rng):
    x = rng.normal(size=(8, 128))
    decoded = np.asarray(fx.quantize(x, "tcq2", alpha=np.float32(1.25)))
    np.testing.assert_allclose(*(np.linalg.norm(v, axis=1) for v in (decoded, 1.25 * x)), 2**-10)


def test_attention_in_the_rotated_domain(rng):
    q, query = fx.quantize(rng.normal(size=(9, 256)), "tcq3"), rng.normal(size=256)
    scores = tcq.decode_rotated(q) @ tcq.rotate(query)
    np.testing.assert_allclose(scores, np.asarray(q) @ query, atol=1e-4)
    with pytest.raises(ValueError, match="not a trellis format"):
        tcq.decode_rotated(fx.quantize(query, "int8"))


def test_rotating_in_place(rng):
    x = rng.standard_normal((3, 256), np.float32)
    expected = trellis.rotate(x)
    assert tcq.rotate(x, out=x) is x
    assert_same_bits(x, expected)


@pytest.mark.parametrize("function", [tcq.whiten, tcq.train])
def test_nan_has_no_direction(function):
    with pytest.raises(ValueError, match=r"x\[129\] is nan"):
        function(np.r_[np.ones(129), np.nan, np.ones(126)])


def test_an_iteration_moves_levels_to_their_means(rng):
    x, levels = rng.standard_normal((6, 128), np.float32), trellis.random_levels(3, rng)
    y = trellis.whiten(x)
    states = trellis.search(y, levels, trellis.unfused)
    expected = [y[states == s].mean() if s in states else levels[s] for s in range(512)]
    trained = tcq.train(np.vstack([1e6 * x, 0 * x]), start=levels, iterations=1)
    np.testing.assert_allclose(trained.levels, expected, atol=1e-6)


def test_training_fits_the_data(rng):
    """Rotated, these values are all 1 or -1, which Gaussian levels suit badly."""
    seen, unseen = tcq.unrotate(rng.choice([-1.0, 1.0], (2, 600, 128)))
    options = {"format": "tcq2", "iterations": 10, "batch": 256}
    codebook = tcq.train(seen, **options, threads=1)
    assert decibels(unseen, "tcq2", codebook) > decibels(unseen, "tcq2") + 3
    assert codebook == tcq.train(seen, **options, threads=3) != tcq.train(seen, **options, seed=1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": np.zeros((4, 128))}, ValueError, "nothing to train on"),
        ({"x": np.zeros((0, 128))}, ValueError, "nothing to train on"),
        ({"format": "q4_0"}, ValueError, "not a trellis format"),
        ({"start": np.zeros(256)}, ValueError, "512 levels, not 256"),
        ({"iterations": -1}, ValueError, "at least 0"),
        ({"batch": 0.5}, TypeError, "batch must be an integer"),
    ],
)
def test_bad_training(options, error, message):
    with pytest.raises(error, match=message):
        tcq.train(**options)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_scratch_memory_does_not_grow_with_the_input():
    program = """if True:
        import numpy as np, floatx as fx
        def peak():
            return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        x = np.broadcast_to(np.ones(128, np.float16), (100_000, 128))
        fx.quantize(x[:1000], "tcq3", threads=2)
        before = peak()
        print(-fx.quantize(x, "tcq3", threads=2).nbytes + peak() - before)
    """
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 4 << 20
