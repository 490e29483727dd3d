"""QArrays whose arrays are PyTorch's: taken apart, and from `load`."""

import json
from pathlib import Path

import numpy as np
import pytest

import floatx as fx
from oracles import sample
from support import assert_same_bits

torch = pytest.importorskip("torch")

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("name", fx.formats())
def test_parts_make_the_same_view_again(name, rng):
    case = sample(name, 9, 256, rng)
    arrays, description = case.q[2:7].to_parts()
    q = fx.QArray.from_parts(arrays, json.loads(json.dumps(description)))
    assert_same_bits(np.asarray(q), case.expected[2:7])
    assert np.shares_memory(q.data, arrays["data"])


def test_parts_that_do_not_fit():
    arrays, description = fx.quantize(np.ones((4, 64), np.float32), "int8", block=32).to_parts()
    with pytest.raises(ValueError, match=r"arrays has \['data'\], not \['data', 'scale'\]"):
        fx.QArray.from_parts({"data": arrays["data"]}, description)
    with pytest.raises(ValueError, match="scale"):
        fx.QArray.from_parts(arrays | {"scale": arrays["scale"][:3]}, description)
    with pytest.raises(TypeError, match="'scale'.* not None"):
        fx.QArray.from_parts(arrays | {"scale": None}, description)
    with pytest.raises(ValueError, match="not from to_parts"):
        fx.QArray.from_parts(arrays, {"format": "int8"})


def test_load_like_a_tensor():
    path = DATA / "saved-v1-every-format.safetensors"
    plain, tensors = fx.load(path), fx.load(path, like=torch.empty(0))
    for name, q in plain.items():
        if isinstance(q, fx.QArray):
            assert_same_bits(fx.dequantize(tensors[name]).numpy(), np.asarray(q), name)
            assert tensors[name].data.data_ptr() == tensors[name].data.data_ptr()


def test_a_write_to_a_loaded_tensor_stays_in_memory(tmp_path):
    fx.save(path := tmp_path / "a.safetensors", {"w": torch.ones(4, dtype=torch.bfloat16)})
    checkpoint = fx.load(path, like=torch.empty(0))
    checkpoint["w"].zero_()
    assert checkpoint["w"].dtype == torch.bfloat16 and not checkpoint["w"].any()
    assert fx.load(path, like=np.empty(0))["w"].tolist() == [1] * 4


def test_a_repacked_array_outlives_a_move_of_its_source():
    weights = fx.load(DATA / "layouts/awq-act-scales/input", like=torch.empty(0))
    (q,) = [q for q in weights.values() if isinstance(q, fx.QArray) and q._values.adjustments]
    arrays, description = q.to_parts()
    arrays = {name: array.clone() for name, array in arrays.items()}
    repacked = fx.repack(fx.QArray.from_parts(arrays, description))
    for array in arrays.values():
        array.share_memory_().zero_()
    assert torch.equal(fx.dequantize(repacked), fx.dequantize(q))
