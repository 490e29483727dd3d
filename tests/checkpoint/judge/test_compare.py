import math
import pickle

import numpy as np
import pytest

import floatx as fx
from files import write, write_gguf

UP, EXPERTS = "blk.0.ffn_up.weight", "blk.0.ffn_up_exps.weight"


@pytest.fixture
def compare(tmp_path):
    def run(a, b, importance=None, **options):
        if importance:
            tensors = {}
            for name, vector in importance.items():
                rows = np.atleast_2d(np.float32(vector))
                counts = np.full((len(rows), 1), 4, "f4")
                tensors |= {f"{name}.in_sum2": 4 * rows, f"{name}.counts": counts}
            options["imatrix"] = write_gguf(tmp_path / "imatrix.gguf", tensors)
        fx.save(tmp_path / "b.safetensors", b)
        return fx.compare(write_gguf(tmp_path / "a.gguf", a), tmp_path / "b.safetensors", **options)

    return run


def weighted(a, b, weights):
    a, b = np.float64(a), np.asarray(b)
    return math.sqrt((weights * (a - b) ** 2).sum() / (weights * a**2).sum())


@pytest.mark.parametrize("shape", [(3, 96), (4000, 576), (2, 600_000)])
def test_weighted_error(shape, compare, rng):
    """Rows of these lengths lie across the places where a tensor is otherwise cut."""
    x, weights = rng.normal(size=shape).astype("f4"), rng.lognormal(0, 3, shape[1])
    q = fx.quantize(x, "q4_0")
    (tensor,) = compare({UP: x}, {UP: q}, {UP: weights}).tensors
    assert tensor.weighted_error == pytest.approx(weighted(x, q, weights), rel=1e-4)
    assert tensor.relative_error == pytest.approx(weighted(x, q, 1), rel=1e-4)


def test_each_expert_has_its_own_importance_and_counts_alike(compare, rng):
    x = rng.normal(size=(3, 8, 64)).astype("f4")
    weights, q = rng.lognormal(0, 2, (3, 64)) * [[1e-20], [1], [1e20]], fx.quantize(x, "q4_0")
    expected = weighted(x, q, (weights / weights.mean(1, keepdims=True))[:, None])
    result = compare({EXPERTS: x}, {EXPERTS: q}, {EXPERTS: weights})
    assert result.weighted_error == pytest.approx(expected, rel=1e-4)


def test_importance_reverses_the_ranking(compare, rng):
    x, weights = rng.normal(size=(64, 256)).astype("f4"), rng.lognormal(0, 3, 256).astype("f4")
    bare, tuned = (
        compare({UP: x}, {UP: fx.quantize(x, "iq4_xs", importance=given)}, {UP: weights})
        for given in (None, weights)
    )
    assert bare.relative_error < tuned.relative_error
    assert bare.weighted_error > tuned.weighted_error


def test_totals_and_kinds(compare):
    sizes = {"blk.0.up": (1, 2), "blk.1.up": (3, 2), "blk.0.down": (1, 2), "head": (1, 2)}
    a = {name: np.ones(shape, "f4") for name, shape in sizes.items()}
    b = {name: a[name] + np.float32([i, 0]) for i, name in enumerate(a, 1)}
    result = compare(a, b, {"blk.0.up": [1, 0], "blk.1.up": [50, 0], "blk.0.down": [0, 1]})
    assert [(t.name, t.kind, t.layer, t.weighted_error) for t in result.tensors] == [
        ("head", "head", None, None),
        ("blk.1.up", "blk.*.up", 1, pytest.approx(2)),
        ("blk.0.up", "blk.*.up", 0, pytest.approx(1)),
        ("blk.0.down", "blk.*.down", 0, pytest.approx(0)),
    ]
    up = result.kinds[1]
    assert (up.name, up.n_tensors) == ("blk.*.up", 2)
    assert (up.relative_error**2, up.weighted_error**2) == pytest.approx((13 / 8, 26 / 8))
    assert result.weighted_error**2 == pytest.approx(26 / 10)
    assert "leaves out head" in result.notes[0]
    assert type(result) is fx.Comparison and pickle.loads(pickle.dumps(result)) == result
    assert repr(result).startswith("<comparison of 4 tensors")


@pytest.mark.parametrize("weights", [[0, 1], [0, 0]])
def test_no_importance_excuses_a_nan(weights, compare):
    result = compare({UP: np.float32([[1, 1]])}, {UP: np.float32([[np.nan, 1]])}, {UP: weights})
    assert result.weighted_error == result.relative_error == math.inf


def test_the_caution_comes_with_any_error(compare):
    x = np.ones((1, 32), "f4")
    assert compare({UP: x}, {UP: x}).notes == ()
    (note,) = compare({UP: x}, {UP: 2 * x}).notes
    assert "unweighted error can rank files wrongly" in note
    blocks = (fx.quantize(x, "q8_0").data, "Q8_0")
    assert "A is quantised itself" in compare({UP: blocks}, {UP: 2 * x}).notes[0]


def test_progress(compare):
    calls, tensors = [], {"a": np.ones(3, "f4"), "b": np.ones(5, "f4")}
    compare(tensors, tensors, progress=lambda *done: calls.append(done), threads=1)
    assert calls == [(3, 8), (8, 8)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"importance": {"blk.9.x": [1, 1]}}, ValueError, "names none of the matrices"),
        ({"importance": {UP: [1, 1, 1]}}, fx.FormatError, "another model's importance"),
        ({"importance": {UP: [1, -1]}}, fx.FormatError, "not negative"),
        ({"imatrix": "absent.gguf"}, FileNotFoundError, "absent.gguf"),
        ({"threads": 0}, ValueError, "threads must be"),
        ({"progress": True}, TypeError, "progress must be a function"),
    ],
)
def test_refusals(options, error, message, compare):
    tensors = {UP: np.ones((1, 2), "f4")}
    with pytest.raises(error, match=message):
        compare(tensors, tensors, **options)


@pytest.mark.parametrize(
    ("config", "message"), [(None, "no config.json"), ('{"model_type": "bert"}', "'bert'")]
)
def test_an_original_that_cannot_be_matched(config, message, tmp_path):
    x = np.ones((1, 2), "f4")
    if config:
        (tmp_path / "config.json").write_text(config)
    theirs = write_gguf(tmp_path / "m.gguf", {UP: x, "output.weight": x})
    with pytest.raises(fx.FormatError, match=f"cannot be matched.*{message}"):
        fx.compare(write(tmp_path / "a.safetensors", {"w": x}), theirs)
    shared = fx.compare(write(tmp_path / "b.safetensors", {"output.weight": x}), theirs)
    assert shared.unmatched == {UP: "is only in B"}
