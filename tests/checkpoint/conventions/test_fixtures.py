"""Each convention's fixture against the dense model that its own library gives."""

import json
import re

import numpy as np
import pytest

import floatx as fx
from files import FIXTURES, REFUSALS, assert_same_tensors, contents, expected, fixture, read


def comparable(name, tensors):
    """ModelOpt loses the sign of zero, and so does adding zero."""
    if name != "modelopt-nvfp4":
        return tensors
    return {key: tensor + tensor.dtype.type(0) for key, tensor in tensors.items()}


def unstacked(tensors):
    """In a folder, MLX's experts get transformers' names."""
    stacks = {key for key in tensors if "switch_mlp" in key}
    return {key: tensor for key, tensor in tensors.items() if key not in stacks} | {
        key.replace("switch_mlp", f"experts.{i}"): matrix
        for key in stacks
        for i, matrix in enumerate(tensors[key])
    }


def test_all_are_there():
    assert (len(FIXTURES), len(REFUSALS)) == (69, 7)


@pytest.mark.parametrize("name", FIXTURES)
def test_load(isa, name):
    def dense(tensor):
        if isinstance(tensor, fx.QArray):
            return fx.dequantize(tensor, dtype="bfloat16")
        return tensor.astype("bfloat16") if tensor.dtype == np.float16 else tensor

    tensors = {key: dense(tensor) for key, tensor in fx.load(fixture(name)).items()}
    assert_same_tensors(comparable(name, tensors), comparable(name, expected(name)))


@pytest.mark.parametrize("name", FIXTURES)
def test_convert(name, tmp_path):
    source = fixture(name)
    out = tmp_path / ("out" if source.is_dir() else "out.safetensors")
    summary = fx.convert(source, out)
    tensors = read(out)
    assert_same_tensors(comparable(name, tensors), comparable(name, unstacked(expected(name))))
    assert summary.nbytes == sum(map(len, contents(out).values()))
    assert list(tmp_path.iterdir()) == [out]
    assert fx.load(out).metadata == {"format": "pt"}
    if not source.is_dir():
        return

    assert not [file for file in contents(out) if "quant" in file]
    config, original = (json.loads((f / "config.json").read_text()) for f in (out, source))
    kept = {k: v for k, v in original.items() if "quantization" not in k and k != "expert_dtype"}
    assert config == kept | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in kept}
    if (source / "model.safetensors.index.json").exists():
        index = json.loads((out / "model.safetensors.index.json").read_text())
        assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
        homes = {key: shard.name for shard in out.glob("*.safetensors") for key in read(shard)}
        assert index["weight_map"] == homes


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals(name, tmp_path):
    source = fixture(name)
    out = tmp_path / ("out" if source.is_dir() else "out.safetensors")
    for use in (
        lambda: dict(fx.load(source)),
        lambda: fx.convert(source, out, dry_run=True),
        lambda: fx.convert(source, out, allow_unscaled=True),
    ):
        with pytest.raises(fx.FormatError) as refusal:
            use()
        assert re.search(REFUSALS[name], str(refusal.value).replace(str(source), ""), re.I)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FIXTURES)
def test_every_weight_works_in_the_other_verbs(name, rng):
    for q in (t for t in fx.load(fixture(name)).values() if isinstance(t, fx.QArray)):
        matrix = q[(-1,) * (q.ndim - 2)]
        dense, x = np.asarray(q)[(-1,) * (q.ndim - 2)], rng.normal(size=(3, q.shape[-1]))
        assert np.array_equal(fx.get_rows(matrix, [2, 0]), dense[[2, 0]])
        error = fx.linear(x.astype(np.float32), matrix) - x @ dense.T
        assert np.linalg.norm(error) <= 1e-5 * np.linalg.norm(x @ dense.T)


@pytest.mark.parametrize("to", ["float16", "float32"])
@pytest.mark.parametrize("name", ["fp8-block-ragged-sharded", "gptq-v1-int3"])
def test_other_dtypes(name, to, tmp_path):
    fx.convert(fixture(name), tmp_path, to=to)
    wanted = {
        key: tensor
        if getattr(tensor, "dtype", None) == np.float32
        else np.asarray(tensor).astype(to)
        for key, tensor in fx.load(fixture(name)).items()
    }
    assert_same_tensors(read(tmp_path), wanted)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == to


@pytest.mark.parametrize("name", FIXTURES)
def test_save_keeps_every_layout(name, tmp_path):
    original = fx.load(fixture(name))
    fx.save(tmp_path / "saved.safetensors", original)
    both = [original, fx.load(tmp_path / "saved.safetensors")]
    assert_same_tensors(*({key: np.asarray(t) for key, t in c.items()} for c in both))
