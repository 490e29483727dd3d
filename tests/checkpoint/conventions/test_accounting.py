"""Every stored tensor is part of a weight, or the model's own, or the reason for a refusal."""

import json
import struct

import numpy as np
import pytest

import floatx as fx
from files import (
    BF16,
    FIXTURES,
    FP8,
    assert_refused,
    assert_same_tensors,
    copy_of,
    edit_tensors,
    expected,
    fixture,
    folder_of,
    read,
    set_quantisation,
    write,
)
from floatx.checkpoint.contents import read_contents

DOWN = "model.layers.0.mlp.down_proj"
ENDINGS = (
    *("weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale", "scale_weight"),
    *("weight_zero_point", "weight_offset", "weight_correction", "weight.absmax", "weight._scale"),
    *("scale", "scales", "biases", "zeros", "qzeros", "SCB"),
    *("alpha", "smooth", "perm", "_weight_x"),
)
# Without these a module is a valid one of another kind.
OPTIONAL = ("weight_codebook", "act.scales")


def containers(folder):
    """By file, the header's metadata, and each tensor's dtype, shape and bytes."""
    files = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        files[path] = (
            header.pop("__metadata__", {}),
            {
                key: (t["dtype"], t["shape"], data[start:][slice(*t["data_offsets"])])
                for key, t in header.items()
            },
        )
    return files


def rewrite(path, metadata, tensors):
    """As the safetensors package would, but for any dtype."""
    header, end = {"__metadata__": metadata}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + len(data)],
        }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(t[2] for t in tensors.values()))


def without_index(name, parent):
    """Which would give away any change of a name."""
    source = copy_of(name, parent)
    (source / "model.safetensors.index.json").unlink(missing_ok=True)
    return source


def weights(source, **options):
    tensors = fx.load(source, **options)
    return {key: np.asarray(t) for key, t in tensors.items() if isinstance(t, fx.QArray)}


@pytest.mark.parametrize("name", FIXTURES)
def test_a_companion_renamed_dropped_or_added(name, tmp_path, rng):
    source = without_index(name, tmp_path)
    files, right, checkpoint = containers(source), weights(source), read_contents(source)
    entries = [entry for entry in checkpoint.entries.values() if entry.is_quantised]
    for trial in range(15):
        entry = entries[rng.integers(len(entries))]
        module = entry.name.removesuffix("weight")
        markers = [key for key in checkpoint.dropped if key == f"{module}comfy_quant"]
        key = str(rng.choice([part.name for part in entry.parts[1:]] + markers))
        path = next(path for path in files if key in files[path][1])
        metadata, tensors = files[path][0], dict(files[path][1])
        separator = "" if module.endswith(".") else rng.choice(["_", "."])
        new = rng.choice([key + "_x", key[:-1], module + separator + rng.choice(ENDINGS)])
        change = ("rename", "drop", "add")[trial % 3]
        is_taken = any(new in others for _, others in files.values())
        if (change == "drop" and key.endswith(OPTIONAL)) or (change != "drop" and is_taken):
            continue
        if change != "drop":
            tensors[new] = tensors[key]
        if change != "add":
            del tensors[key]
        rewrite(path, metadata, tensors)
        try:
            # With its only companion gone, or given to another, that is the user's own decision.
            found = weights(source, allow_unscaled=change != "drop" and ".shard_" not in new)
        except fx.FormatError:
            found = right
        print(change, key, new)
        assert_same_tensors(found, right)
        rewrite(path, *files[path])


@pytest.mark.parametrize(
    ("name", "ending"), [("fp8-shards-one-scale", "weight_scale"), ("awq-act-scales", "act.scales")]
)
def test_a_misspelt_companion_in_another_module(name, ending, tmp_path):
    source = without_index(name, tmp_path)
    for path, (metadata, tensors) in containers(source).items():
        misspelt = {key[:-1] if key.endswith(ending) else key: t for key, t in tensors.items()}
        rewrite(path, metadata, misspelt)
    with pytest.raises(fx.FormatError, match=f"{ending[:-1]}'"):
        fx.load(source, allow_unscaled=True)


@pytest.mark.parametrize("name", FIXTURES)
@pytest.mark.parametrize("dtype", ["F17", "f4"])
def test_a_part_of_an_unknown_dtype(name, dtype, tmp_path):
    source = without_index(name, tmp_path)
    files = containers(source)
    entry = next(e for e in read_contents(source).entries.values() if e.is_quantised)
    for part in entry.parts:
        metadata, tensors = files[part.file.path]
        rewrite(part.file.path, metadata, tensors | {part.name: (dtype, *tensors[part.name][1:])})
        with pytest.raises(fx.FormatError):
            dict(fx.load(source))
        rewrite(part.file.path, metadata, tensors)


@pytest.mark.parametrize(
    ("name", "part", "value"),
    [
        ("fp8-block", "weight_scale_inv", np.nan),
        ("ct-nvfp4", "weight_scale", np.nan),
        ("ct-nvfp4", "weight_global_scale", np.inf),
        ("ct-nvfp4", "weight_global_scale", 0),
        ("modelopt-nvfp4", "weight_scale_2", -np.inf),
        ("ct-mxfp4", "weight_scale", 255),
        ("gptq-v1-asym", "scales", np.inf),
        ("bnb-fp4", "absmax", np.nan),
        ("mlx-affine4", "biases", -np.inf),
        ("mlx-nvfp4", "scales", 255),
        ("mlx-nvfp4-experts", "global_scale", np.nan),
        ("awq-act-scales", "act.scales", 0),
        ("comfy-int8-convrot", "weight_scale", np.nan),
        ("comfy-w4a8", "weight_codebook", np.inf),
    ],
)
def test_a_scale_that_is_not_sound(name, part, value, tmp_path):
    source = copy_of(name, tmp_path)
    tensors = read(source)
    key = min(key for key in tensors if key.endswith(part))
    (scale := tensors[key].copy()).flat[-1] = value
    write(source / "model.safetensors", tensors | {key: scale})
    message = f"{key}' is (nan|-?inf|0)"
    assert_refused(source, message)
    checkpoint = fx.load(source)
    with pytest.raises(fx.FormatError, match=message):
        dict(checkpoint)


def test_a_scale_of_zero_may_multiply_but_not_divide(tmp_path):
    tensors = {"a.weight": np.ones((2, 2), FP8), "a.weight_scale_inv": np.float32([1, 0])}
    source = folder_of(tmp_path, tensors, quant_method="fp8")
    assert np.asarray(fx.load(source)["a.weight"]).tolist() == [[1, 1], [0, 0]]
    set_quantisation(source, {"weight_scale_semantics": "inverse"})
    assert_refused(source, r"scale_inv' is 0 at \[1, 0\], where a finite divisor")


def test_what_save_wrote_may_have_any_scale(tmp_path):
    q = fx.QArray(np.ones((1, 1), FP8), scale=np.float32(np.inf))
    fx.save(path := tmp_path / "q.safetensors", {"q": q})
    assert np.asarray(fx.load(path)["q"]) == np.inf


@pytest.mark.parametrize("dtype", [FP8, np.int8])
@pytest.mark.parametrize(
    ("codes", "scale"),
    [
        ("a.weight._data", "a.weight._scale"),
        ("a.weight", "a.w_scale"),
        ("a.weight", "a.input_scale"),
    ],
)
def test_an_unknown_convention_with_no_config(codes, scale, dtype, tmp_path):
    source = folder_of(tmp_path, {codes: np.ones((2, 2), dtype), scale: np.ones((2, 1), "f4")})
    assert_refused(source, f"beside '{scale}'")


def test_a_plain_cast_may_have_parameters_called_scale(tmp_path):
    names = ("a.weight", "a.norm.scale", "logit_scale", "text_projection")
    tensors = dict.fromkeys(names, np.ones(2, FP8))
    assert fx.load(folder_of(tmp_path, tensors)).keys() == tensors.keys()


def test_allow_unscaled(tmp_path):
    source = copy_of("fp8-block", tmp_path)
    edit_tensors(source / "model.safetensors", lambda t: t.pop(f"{DOWN}.weight_scale_inv"))
    fx.convert(source, tmp_path / "out", allow_unscaled=True)
    widened = {f"{DOWN}.weight": read(source)[f"{DOWN}.weight"].astype(BF16)}
    assert_same_tensors(read(tmp_path / "out"), expected("fp8-block") | widened)


@pytest.mark.parametrize(
    ("tensors", "library"),
    [
        ({"a.codes": "i2", "a.codebooks": "f2", "a.scales": "f2"}, "AQLM"),
        ({"a.trellis": "i2", "a.suh": "f2", "a.svh": "f2"}, "ExLlama"),
        ({"a.qweight": "i1", "a.wscales": "f2"}, "Nunchaku"),
        ({"a._weight_qdata": FP8, "a._weight_scale": "f4"}, "torchao"),
        ({"a.W_q": "f2", "a.encoded_state_dict": "u1"}, "HQQ"),
        ({"a.weight": "u4", "a.biases": "f2"}, "MLX"),
        ({"a.B": "i4", "a.s": "f2"}, "a.s"),
        ({"a.experts": FP8, "a.experts_w_scale": "f4"}, "a.experts_w_scale"),
        ({"a.weight": FP8, "a.weight_quantizer.amax": "f4"}, "amax"),
    ],
)
def test_other_libraries_are_named(tensors, library, tmp_path):
    path = write(tmp_path / "m.safetensors", {k: np.ones((2, 2), t) for k, t in tensors.items()})
    with pytest.raises(fx.FormatError, match=library):
        fx.load(path, allow_unscaled=True)


@pytest.mark.parametrize("name", ["fp8-block", "mlx-affine4", "gptq-v1-asym", None])
def test_a_models_own_tensors_pass(name, tmp_path):
    own = {
        "embeddings.position_ids": np.arange(4)[None],
        "attn.relative_position_index": np.ones((2, 2), "i4"),
        "attn.logit_scale": np.ones((2, 1, 1), "f4"),
        "attn.bias": np.ones((1, 1, 2, 2), "u1"),
        "router.scale": np.ones(2, BF16),
        "router.per_expert_scale": np.ones(2, BF16),
        "gate.weight": np.ones((2, 2), BF16),
        "gate.tid2eid": np.ones((2, 2), "i4"),
        f"{DOWN}.bias": np.ones(2, BF16),
        f"{DOWN}.lora_A.weight": np.ones((2, 2), BF16),
    }
    source = without_index(name, tmp_path) if name else folder_of(tmp_path, {})
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(own))
    fx.convert(source, tmp_path / "out")
    assert_same_tensors(read(tmp_path / "out"), (expected(name) if name else {}) | own)


def test_a_key_that_rearranges_the_weights(tmp_path):
    source = copy_of("ct-int4", tmp_path)
    set_quantisation(source, {"damp_percent": 0.1, "rotation": None, "use_hadamard": False})
    assert fx.load(source).keys() == expected("ct-int4").keys()
    set_quantisation(source, {"use_hadamard": True})
    assert_refused(source, "use_hadamard is True, which may rearrange")


def test_the_headers_keys_about_quantisation(tmp_path):
    tensors, out = read(fixture("comfy-scaled-fp8")), tmp_path / "out.safetensors"
    metadata = {"quantization": "fp8", "quantization_config": '{"bits": 8}', "author": "me"}
    fx.convert(path := write(tmp_path / "m.safetensors", tensors, metadata), out)
    assert fx.load(out).metadata == {"format": "pt", "author": "me"}
    write(path, tensors, {"quantization_config": '{"weight_layout": "blocked"}'})
    with pytest.raises(fx.FormatError, match="weight_layout is 'blocked'"):
        fx.load(path)
