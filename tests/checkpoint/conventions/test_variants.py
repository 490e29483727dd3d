"""Checkpoints as they vary in the wild: each gives the right model or is refused by name."""

import json
import os

import numpy as np
import pytest

import floatx as fx
from files import (
    BF16,
    FP8,
    assert_converts,
    assert_refused,
    assert_same_tensors,
    contents,
    copy_of,
    edit_json,
    edit_tensors,
    expected,
    fixture,
    folder_of,
    read,
    set_quantisation,
    write,
)

DOWN = "model.layers.0.mlp.down_proj"
INDEX = "model.safetensors.index.json"
SHARDED = "fp8-block-ragged-sharded"


def rebuilt(value, change):
    """With `change` applied to every object within."""
    if not isinstance(value, dict):
        return value
    return change({key: rebuilt(item, change) for key, item in value.items()})


WORDS = ("quant_method", "format", "checkpoint_format", "version", "type", "quant_algo")
ABSENT = ("text_config", "compression_config", "dynamic", "weight_block_size", "config_groups")
SAVINGS = {
    "bom-crlf": lambda v: json.dumps(v, indent=4).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda v: json.dumps(v, sort_keys=True).encode("utf-16"),
    "case": lambda v: json.dumps(
        rebuilt(v, lambda o: o | {k: f" {o[k].swapcase()}" for k in WORDS if type(o.get(k)) is str})
    ).encode(),
    "no-nulls": lambda v: json.dumps(
        rebuilt(v, lambda o: {k: x for k, x in o.items() if x is not None and k != "metadata"})
    ).encode(),
    "more-nulls": lambda v: json.dumps(
        rebuilt(v, lambda o: dict.fromkeys(ABSENT) | o if {"quant_method", "dtype"} & {*o} else o)
    ).encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    "name", [SHARDED, "gptq-v2-asym", "awq-gemm", "ct-int4-asym", "modelopt-fp8", "bnb-fp4"]
)
def test_json_as_editors_save_it(name, saving, tmp_path):
    source = copy_of(name, tmp_path)
    for path in source.glob("*.json"):
        path.write_bytes(SAVINGS[saving](json.loads(path.read_text())))
    config = json.loads((assert_converts(source, name) / "config.json").read_text("ascii"))
    assert "quantization_config" not in config


@pytest.mark.parametrize("name", ["fp8-block", "ct-int8", "ct-int4", "awq-gemm", "gptq-v2-asym"])
@pytest.mark.parametrize("method", [None, "absent"])
def test_no_quant_method(name, method, tmp_path):
    source = copy_of(name, tmp_path)
    set_quantisation(source, {"quant_method": None})
    if method:
        edit_json(source / "config.json", lambda c: c["quantization_config"].pop("quant_method"))
    assert_converts(source, name)


@pytest.mark.parametrize("home", ["text_config", "compression_config", "quantize_config.json"])
def test_other_homes_of_the_description(home, tmp_path):
    def move(config):
        section = config.pop("quantization_config")
        if home.endswith(".json"):
            (source / home).write_text(json.dumps(section))
        else:
            config[home] = {"quantization_config": section} if home == "text_config" else section

    source = copy_of("gptq-v2-asym", tmp_path)
    (source / "quantize_config.json").unlink(missing_ok=True)
    edit_json(source / "config.json", move)
    out = assert_converts(source, "gptq-v2-asym")
    assert contents(out).keys() == {"config.json", "model.safetensors"}
    assert "gptq" not in (out / "config.json").read_text()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8-block", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("fp8-block", {"quant_method": 8}, "quant_method is 8, where a string"),
        ("fp8-block", {"weight_block_size": [64, 64]}, r"config's blocks \[\(64, 64\)\]"),
        ("fp8-block", {"weight_block_size": [0, 128]}, "weight_block_size is"),
        ("fp8-block", {"weight_block_size": "128"}, "weight_block_size is"),
        (SHARDED, {"weight_block_size": None}, "weight_block_size"),
        ("gptq-v1-asym", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq-v1-asym", {"checkpoint_format": "gptq", "format": "gptq_v2"}, "'gptq_v2'"),
        ("gptq-v1-asym", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("awq-gemm", {"version": "GEMV"}, "version is 'GEMV'"),
        ("ct-int4", {"format": "marlin-24"}, "'marlin-24'"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}, "rotation"),
        ("ct-int8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
    ],
)
def test_unknown_layouts(name, changes, message, tmp_path):
    set_quantisation(source := copy_of(name, tmp_path), changes)
    assert_refused(source, message)


def test_gptq_without_a_config(tmp_path):
    source = copy_of("gptq-v1-asym", tmp_path)
    for path in source.glob("*.json"):
        path.unlink()
    assert_refused(source, "which version")


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("fp8-block", ["weight", "weight_scale_inv"]),
        ("fp8-per-channel", ["weight", "weight_scale"]),
        ("ct-int8", ["weight", "weight_scale"]),
        ("ct-nvfp4", ["weight_packed", "weight_scale", "weight_global_scale"]),
        ("ct-int4-asym", ["weight_packed", "weight_scale", "weight_zero_point", "weight_shape"]),
        ("modelopt-nvfp4", ["weight", "weight_scale", "weight_scale_2"]),
        ("gptq-v1-actorder", ["qweight", "qzeros", "scales", "g_idx"]),
        ("awq-gemm", ["qweight", "qzeros", "scales"]),
        ("bnb-int8", ["weight", "SCB"]),
        ("bnb-fp4", ["weight", "weight.absmax", "weight.quant_state.bitsandbytes__fp4"]),
    ],
)
def test_a_missing_part_of_a_module(name, parts, tmp_path):
    source, tensors = copy_of(name, tmp_path), read(fixture(name))
    for missing in (f"{DOWN}.{part}" for part in parts):
        write(source / "model.safetensors", {k: t for k, t in tensors.items() if k != missing})
        assert_refused(source, "down_proj")


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq-v1-actorder", "g_idx", lambda t: t + 1, "out of range"),
        ("gptq-v1-actorder", "g_idx", lambda t: t - 1, "out of range"),
        ("gptq-v1-asym", "scales", lambda t: t[:, 1:], "scales is float16"),
        ("fp8-per-channel", "weight_scale", lambda t: t[1:], "down_proj.weight"),
        ("fp8-block", "weight_scale_inv", lambda t: t.astype("i4"), "is int32"),
        ("ct-int4", "weight_shape", lambda t: t * 2, "fits no one num_bits"),
        ("bnb-int8", "weight_format", lambda t: t + np.uint8(1), "tiled"),
    ],
)
def test_a_part_that_does_not_fit(name, part, change, message, tmp_path):
    source, key = copy_of(name, tmp_path), f"{DOWN}.{part}"
    edit_tensors(source / "model.safetensors", lambda t: t.update({key: change(t[key])}))
    assert_refused(source, message)


def test_the_block_is_the_declared_one(tmp_path):
    tensors = {"a.weight": np.ones((192, 4), FP8), "a.weight_scale_inv": np.float32([[2], [3]])}
    source = folder_of(tmp_path, tensors, quant_method="fp8", weight_block_size=[128, 128])
    assert np.asarray(fx.load(source)["a.weight"])[:, 0].tolist() == [2] * 128 + [3] * 64


@pytest.mark.parametrize(
    ("scale_name", "scale", "settings", "values"),
    [
        ("weight_scale", np.float32([2, 4]), {}, [[2, 2], [4, 4]]),
        ("qscale_weight", np.float16(2), {}, [[2, 2], [2, 2]]),
        ("weight_scale_inv", np.uint8([[128]]), {}, [[2, 2], [2, 2]]),
        ("weight_scale_inv", np.float32(2), {"weight_scale_semantics": "inverse"}, [[0.5] * 2] * 2),
    ],
)
def test_other_fp8_scales(scale_name, scale, settings, values, tmp_path):
    tensors = {"a.weight": np.ones((2, 2), FP8), f"a.{scale_name}": scale}
    source = folder_of(tmp_path, tensors, quant_method="fp8", **settings)
    assert {name: np.asarray(q).tolist() for name, q in fx.load(source).items()} == {
        "a.weight": values
    }


def test_overflow_is_an_error_but_a_stored_infinity_is_kept(tmp_path):
    codes = np.zeros((3, 4), FP8)
    codes[2, 1] = -448
    tensors = {"a.weight": codes, "a.weight_scale": np.float32(1000), "mask": BF16(-np.inf)}
    source = folder_of(tmp_path, tensors, quant_method="fp8")
    with pytest.raises(ValueError, match=r"'a.weight' overflows float16.* \[2, 1\] is -448000"):
        fx.convert(source, tmp_path / "out", to="float16")
    assert not (tmp_path / "out").exists()
    fx.convert(source, tmp_path / "out", to="float32")
    assert read(tmp_path / "out")["mask"] == -np.inf


def test_missing_shards(tmp_path):
    source = copy_of(SHARDED, tmp_path)
    first, second, _ = sorted(source.glob("*.safetensors"))
    with pytest.raises(fx.FormatError, match="one shard of several"):
        fx.load(first)
    edit_tensors(second, lambda tensors: tensors.popitem())
    assert_refused(source, f"{second.name} lacks")
    second.unlink()
    assert_refused(source, f"{second.name}', which is missing")
    (source / INDEX).unlink()
    assert_refused(source, "only 2 of 3 shards")


def test_an_index_beside_a_lone_file(tmp_path):
    source, extra = copy_of("fp8-block", tmp_path), {"mtp.weight": np.ones(2, BF16)}
    homes = dict.fromkeys(read(source), "model.safetensors") | {"mtp.weight": "mtp.safetensors"}
    write(source / "mtp.safetensors", extra)
    (source / INDEX).write_text(json.dumps({"weight_map": homes}))
    fx.convert(source, tmp_path / "out")
    assert_same_tensors(read(tmp_path / "out"), expected("fp8-block") | extra)
    stale = dict.fromkeys(homes, "model-00001-of-00002.safetensors")
    (source / INDEX).write_text(json.dumps({"weight_map": stale}))
    assert fx.load(source).keys() == expected("fp8-block").keys()


def test_shards_without_an_index_get_one(tmp_path):
    source = copy_of(SHARDED, tmp_path)
    (source / INDEX).unlink()
    index = json.loads((assert_converts(source, SHARDED) / INDEX).read_text())
    assert index["weight_map"].keys() == expected(SHARDED).keys()


@pytest.mark.parametrize(
    "home", ["../x.safetensors", "a/../../x.safetensors", "..\\x", "C:x", None]
)
def test_an_index_cannot_leave_its_folder(home, tmp_path):
    source, outside = copy_of(SHARDED, tmp_path), write(tmp_path / "x.safetensors", {"x": BF16(1)})
    edit_json(source / INDEX, lambda index: index["weight_map"].update(x=home or str(outside)))
    assert_refused(source, "not a file in its folder")


@pytest.mark.parametrize("text", ["", "[]", '{"a": 1,}', "{'a': 1}", '{"a": 1} // note'])
@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_broken_json(name, text, tmp_path):
    source = copy_of(SHARDED, tmp_path)
    (source / name).write_text(text)
    assert_refused(source, f"{name} (is not valid JSON|holds)")


@pytest.mark.parametrize("keys", [["llm_config"], ["thinker_config", "text_config"]])
def test_the_config_of_a_part(keys, tmp_path):
    def nested(config):
        for key in reversed(keys):
            config = {"dtype": config["dtype"], key: config}
        return config

    source = copy_of("gptq-v2-asym", tmp_path)
    (source / "quantize_config.json").unlink()
    section = json.loads((source / "config.json").read_text())["quantization_config"]
    config = nested({"dtype": "float16", "quantization_config": section})
    (source / "config.json").write_text(json.dumps(config))
    out = assert_converts(source, "gptq-v2-asym")
    assert json.loads((out / "config.json").read_text()) == nested({"dtype": "bfloat16"})


def test_mistrals_own_config_loses_its_quantisation(tmp_path):
    params = {"dim": 64, "quantization": {"qformat_weight": "fp8_e4m3"}}
    source = copy_of("fp8-per-tensor", tmp_path)
    (source / "params.json").write_text(json.dumps(params))
    out = assert_converts(source, "fp8-per-tensor")
    assert json.loads((out / "params.json").read_text()) == {"dim": 64}


@pytest.mark.parametrize("has_index", [False, True])
def test_autogptqs_file_name_becomes_one_that_transformers_finds(has_index, tmp_path):
    source, name = copy_of("gptq-v1-asym", tmp_path), "gptq_model-4bit-32g.safetensors"
    (source / "model.safetensors").rename(source / name)
    if has_index:
        index = {"weight_map": dict.fromkeys(read(source), name)}
        (source / f"{name}.index.json").write_text(json.dumps(index))
    written = contents(assert_converts(source, "gptq-v1-asym")).keys() - {"config.json"}
    assert written == ({INDEX, name} if has_index else {"model.safetensors"})


def test_side_files(tmp_path):
    source = copy_of("fp8-block", tmp_path)
    copied = {"tokenizer.json": b"\xef\xbb\xbf{}\r\n", "empty": b"", "code/model.py": b"pass"}
    copied |= {"2_Dense/model.safetensors": b"a layer", "params.json": b"[]"}
    left = ["checkpoint-50/model.safetensors", "consolidated.safetensors"]
    left += ["original/consolidated.00.pth", f"original/{INDEX}", "pytorch_model.bin"]
    for name, data in (copied | dict.fromkeys([*left, ".git/HEAD"], b"x")).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(data)
    summary = fx.convert(source, tmp_path / "out")
    written = contents(tmp_path / "out")
    assert written.keys() == {*copied, "config.json", "model.safetensors"}
    assert copied.items() <= written.items()
    assert summary.left_out == tuple(left)


@pytest.fixture
def snapshot(tmp_path):
    """As the Hugging Face cache holds a model: links to files with no names of their own."""
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshots" / "0123"
    blobs.mkdir(), folder.mkdir(parents=True)
    for i, (name, data) in enumerate((contents(fixture(SHARDED)) | {"merges.txt": b"a"}).items()):
        (blobs / str(i)).write_bytes(data)
        (folder / name).symlink_to(os.path.join("..", "..", "blobs", str(i)))
    return folder


def test_a_snapshot_of_links(snapshot):
    out = assert_converts(snapshot, SHARDED)
    assert (out / "merges.txt").read_bytes() == b"a"
    assert not any(path.is_symlink() for path in out.iterdir())
