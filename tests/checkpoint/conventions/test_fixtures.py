"""Each convention's fixture against the dense model that its own library gives."""

import json

import numpy as np
import pytest

import floatx as fx
from files import FIXTURES, assert_same_tensors, contents, expected, fixture, read


def comparable(name, tensors):
    """ModelOpt loses the sign of zero, and so does adding zero."""
    if name != "modelopt-nvfp4":
        return tensors
    return {key: tensor + tensor.dtype.type(0) for key, tensor in tensors.items()}


def test_all_are_there():
    assert len(FIXTURES) == 32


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
    assert_same_tensors(comparable(name, tensors), comparable(name, expected(name)))
    assert summary.nbytes == sum(map(len, contents(out).values()))
    assert list(tmp_path.iterdir()) == [out]
    if not source.is_dir():
        return

    assert not {"hf_quant_config.json", "quantize_config.json"} & contents(out).keys()
    config, original = (json.loads((f / "config.json").read_text()) for f in (out, source))
    kept = {k: v for k, v in original.items() if k not in ("quantization_config", "expert_dtype")}
    assert config == kept | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in kept}
    if (source / "model.safetensors.index.json").exists():
        index = json.loads((out / "model.safetensors.index.json").read_text())
        assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
        homes = {key: shard.name for shard in out.glob("*.safetensors") for key in read(shard)}
        assert index["weight_map"] == homes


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
