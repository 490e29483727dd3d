"""Each library's layouts, beyond what its fixtures hold. Most cases are a fixture rearranged."""

import json
import pickle

import numpy as np
import pytest

import floatx as fx
from files import (
    BF16,
    FP8,
    assert_converts,
    assert_refused,
    assert_same_tensors,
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
from floatx.checkpoint.contents import read_contents

DOWN = "model.layers.0.mlp.down_proj"
QKV = "blocks.0.attn.qkv"


def dense(source):
    return {key: np.asarray(t) for key, t in fx.load(source).items()}


def marker(**fields):
    return np.frombuffer(json.dumps(fields).encode(), np.uint8)


def with_tensors(name, parent, tensors):
    """None removes one."""
    source = copy_of(name, parent)
    (source / "model.safetensors.index.json").unlink(missing_ok=True)
    kept = {key: t for key, t in (read(source) | tensors).items() if t is not None}
    write(source / "model.safetensors", kept)
    return source


def quark(**scheme):
    return {"global_quant_config": {"weight": {"dtype": "int4", "qscheme": "per_group"} | scheme}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("autoround-sym", {"packing_format": None}, "packing_format is None"),
        ("autoround-sym", {"packing_format": "auto_round:new"}, "'auto_round:new'"),
        ("autoround-sym", {"extra_config": {".*": {"bits": 5}}}, "bits is 5"),
        ("autoround-sym", {"extra_config": {"a": {"data_type": "fp8"}}}, "data_type is 'fp8'"),
        ("autoround-sym", {"act_bits": 8}, "act_bits is 8"),
        ("autoround-sym", {"rotation_config": {"size": 32}}, "rotation_config"),
        ("autoround-sym", {"extra_config": {}}, r"config's blocks \[\(32,\)\]"),
        ("autoround-asym", {"quant_method": None}, "calls for 'auto-round'"),
        ("quark-int4-order", {"export": {}}, "pack_method is None"),
        ("autoround-mxfp4", {"data_type": "nv_fp"}, "data_type is 'nv_fp'"),
        ("quark-int4", {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
        ("quark-int4", {"algo_config": [{"name": "rotation"}]}, "rotation of weights"),
        ("quark-int4", {"global_quant_config": {"weight": [{}, {}]}}, "weight is"),
        ("quark-int4", {"global_quant_config": {}}, "no scheme"),
        ("quark-int4", {"layer_type_quant_config": {"Conv2d": {}}}, "no classes"),
        ("quark-int4", {"layer_quant_config": {"*" * 10**5: {}}}, "past the limit"),
        ("quark-int4", quark(dtype="fp6_e2m3"), "dtype is 'fp6_e2m3'"),
        ("quark-int4", quark(dtype="int8"), "qscheme is 'per_group'"),
        ("quark-int4", quark(ch_axis=0), "ch_axis is 0"),
        ("quark-int4", quark(group_size=16), "groups of 16"),
        ("quark-int4", quark(dtype="fp4"), "is bfloat16, where uint8"),
        ("nvfp4-tiled-declared", {"checkpoint_weight_scale_layout": "blocked"}, "'blocked'"),
        ("nvfp4-tiled-declared", {"swap_weight_nibbles": "no"}, "true or false"),
        ("modelopt-nvfp4", {"checkpoint_weight_scale_layout": "swizzled"}, "where tiles"),
        ("modelopt-fused-experts-nvfp4", {"swap_weight_nibbles": True}, "stack of experts"),
        ("fp8-mimo-qkv-slabs", {"weight_block_size": [64, 64]}, "config's blocks"),
    ],
)
def test_a_config_that_cannot_be_followed(name, changes, message, tmp_path):
    set_quantisation(source := copy_of(name, tmp_path), changes)
    assert_refused(source, message)


@pytest.mark.parametrize(
    "name", ["mlx-nvfp4-experts", "comfy-w4a8", "comfy-w4a4", "comfy-nvfp4", "fp8-mimo-qkv-slabs"]
)
def test_what_is_derived_can_be_sent_to_a_worker(name):
    entries = pickle.loads(pickle.dumps(read_contents(fixture(name)).entries))
    built = {key: np.asarray(entry.build()) for key, entry in entries.items()}
    assert_same_tensors(built, dense(fixture(name)))


def test_auto_rounds_two_files_must_agree(tmp_path):
    source = copy_of("autoround-asym", tmp_path)
    other = {"packing_format": "auto_round:auto_gptq"}
    edit_json(source / "quantization_config.json", lambda config: config.update(other))
    assert_refused(source, "given as each of")


# ---- MLX ----


@pytest.mark.parametrize("own", [True, {"group_size": 64, "bits": 4}])
def test_a_modules_name_is_not_taken_for_a_setting(own, tmp_path):
    module = "layers.0.block_sparse_moe.gate"
    tensors = {
        key.replace(DOWN, module): tensor
        for key, tensor in read(fixture("mlx-affine4")).items()
        if key.startswith(DOWN)
    }
    source = folder_of(tmp_path, tensors, group_size=64, bits=4, **{module: own})
    assert np.array_equal(
        fx.load(source)[f"{module}.weight"], fx.load(fixture("mlx-affine4"))[f"{DOWN}.weight"]
    )


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"group_size": 64, "bits": 8}, "not 8 bits in groups of 64"),
        ({"group_size": 64}, "no config gives its bits"),
        ({"group_size": 256, "bits": 1}, "bits is 1"),
        ({"group_size": 64, "bits": 4, "mode": "nf4"}, "mode is 'nf4'"),
        ({"group_size": 64, "bits": 4, "mode": "mxfp4"}, "no 4 bits in groups of 64"),
        ({"group_size": 64, "bits": 4, DOWN: False}, "config has false"),
        ({"group_size": 64, "bits": 4, DOWN: {"mode": "mxfp8"}}, "is bfloat16, where uint8"),
    ],
)
def test_mlx_settings_that_do_not_fit(section, message, tmp_path):
    source = copy_of("mlx-affine4", tmp_path)
    edit_json(source / "config.json", lambda config: config.update(quantization=section))
    assert_refused(source, message)


@pytest.mark.parametrize("name", ["mlx-mxfp8", "mlx-nvfp4", "mlx-affine4"])
def test_mlx_without_a_config(name, tmp_path):
    source = copy_of(name, tmp_path)
    (source / "config.json").unlink()
    if name == "mlx-affine4":
        assert_refused(source, "MLX's, but no config")
    else:
        assert_converts(source, name)


@pytest.mark.parametrize("section", [None, {"quant_method": "mxfp4"}])
def test_either_of_mlxs_sections_will_do(section, tmp_path):
    source = copy_of("mlx-affine-mixed", tmp_path)
    change = {"quantization_config": section} if section else {"quantization": None}
    edit_json(source / "config.json", lambda config: config.update(change))
    assert_converts(source, "mlx-affine-mixed")


@pytest.mark.parametrize(
    ("model_type", "out"), [("qwen3_moe", "out.safetensors"), ("deepseek_v3", "out")]
)
@pytest.mark.parametrize("name", ["mlx-affine-experts", "mlx-nvfp4-experts"])
def test_mlxs_names_stay_with_a_note(name, model_type, out, tmp_path):
    source = copy_of(name, tmp_path)
    edit_json(source / "config.json", lambda config: config.update(model_type=model_type))
    notes = fx.convert(source, tmp_path / out).notes
    assert_same_tensors(read(tmp_path / out), expected(name))
    assert "switch_mlp" in notes[-1] and len(notes) == 1 + (out == "out")
    assert fx.load(tmp_path / out).metadata["format"] == ("mlx" if out == "out" else "pt")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_transformers_finds_mlxs_experts(model_type, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    source, stacks = fixture("mlx-affine-experts"), expected("mlx-affine-experts")
    if model_type == "mixtral":  # and dense, as mlx-lm saves one
        config = json.loads((source / "config.json").read_text())
        config = {key: value for key, value in config.items() if "quant" not in key}
        renamed = {k.replace(".mlp.", ".block_sparse_moe."): t for k, t in stacks.items()}
        source = folder_of(tmp_path, {k: t for k, t in renamed.items() if "_norm" not in k})
        config |= {"model_type": model_type, "intermediate_size": 32}
        (source / "config.json").write_text(json.dumps(config))
    assert not fx.convert(source, tmp_path / "out").notes
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    gate, up, down = (
        torch.tensor(stacks[f"model.layers.0.mlp.switch_mlp.{layer}_proj.weight"].astype("f4"))
        for layer in ("gate", "up", "down")
    )
    experts = model.model.layers[0].mlp.experts
    assert torch.equal(experts.gate_up_proj.float(), torch.cat([gate, up], 1))
    assert torch.equal(experts.down_proj.float(), down)


# ---- ComfyUI and tiles ----


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("comfy-int8", {"comfy_quant": marker(format="awq_w4a16")}, "'awq_w4a16'"),
        ("comfy-int8", {"comfy_quant": marker(convrot=True)}, "256 does not divide 48"),
        ("comfy-int8", {"comfy_quant": marker(convrot=1, convrot_groupsize=8)}, "power of 4"),
        ("comfy-int8", {"comfy_quant": marker(hadamard=16)}, "hadamard is 16"),
        ("comfy-mxfp8", {"comfy_quant": marker(format="mxfp8", convrot=True)}, "convrot is True"),
        ("comfy-mxfp8", {"comfy_quant": marker()}, "where int8"),
        ("comfy-mxfp8", {"comfy_quant": None}, "swizzled"),
        ("comfy-nvfp4", {"comfy_quant": None}, "swizzled"),
        ("comfy-nvfp4", {"weight_scale": np.ones((144, 6), FP8)}, "where tiles"),
        ("comfy-w4a8", {"weight_correction": np.ones(2, "f4")}, "weight_correction"),
        ("comfy-w4a8", {"weight_s_rel": np.ones((24, 64), FP8)}, "neither 4 nor 6 bits"),
        ("comfy-w4a8", {"weight_codebook": np.ones(8, "f4")}, r"not \(16,\)"),
    ],
)
def test_a_comfyui_module_that_cannot_be_read(name, changes, message, tmp_path):
    tensors = {f"{QKV}.{part}": tensor for part, tensor in changes.items()}
    assert_refused(with_tensors(name, tmp_path, tensors), message)


def test_comfyuis_header_prevails(tmp_path):
    source, tensors = copy_of("comfy-int8-convrot", tmp_path), read(fixture("comfy-int8-convrot"))
    markers = [key for key in tensors if key.endswith(".comfy_quant")]
    layers = {key.rpartition(".")[0]: json.loads(tensors[key].tobytes()) for key in markers}
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})}
    write(source / "model.safetensors", tensors | dict.fromkeys(markers, marker()), metadata)
    assert_converts(source, "comfy-int8-convrot")


@pytest.mark.parametrize("name", ["comfy-quant-fp8", "comfy-nvfp4", "comfy-w4a4"])
def test_a_factor_for_each_input_goes_into_the_columns(name, tmp_path, rng):
    weight = dense(fixture(name))[f"{QKV}.weight"]
    factors = rng.random(weight.shape[1]).astype(BF16)
    found = dense(with_tensors(name, tmp_path, {f"{QKV}.pre_quant_scale": factors}))
    assert np.array_equal(found[f"{QKV}.weight"], weight * factors.astype("f4"))


def test_a_padded_weight_is_reported(tmp_path):
    source = with_tensors("comfy-nvfp4", tmp_path, {f"{QKV}.bias": np.ones(140, BF16)})
    (note,) = fx.convert(source, tmp_path / "out").notes
    assert "144 rows and its bias 140" in note


def test_the_two_keys_for_tiles_are_independent(tmp_path):
    name, key = "nvfp4-tiled-declared", "transformer_blocks.0.attn.to_q.weight"
    right = dense(fixture(name))[key]
    source = copy_of(name, tmp_path)
    set_quantisation(source, {"swap_weight_nibbles": None})
    assert np.array_equal(dense(source)[key], right[:, np.arange(128) ^ 1])
    set_quantisation(source, {"checkpoint_uses_packed_qkv": True})
    assert np.array_equal(dense(source)[key], right)

    source, key = copy_of("modelopt-nvfp4", tmp_path), f"{DOWN}.weight"
    right = dense(source)[key]
    set_quantisation(source, {"swap_weight_nibbles": True})
    assert np.array_equal(dense(source)[key], right[:, np.arange(128) ^ 1])


def test_scales_that_are_not_whole_tiles_need_no_config(tmp_path):
    path = write(tmp_path / "m.safetensors", read(fixture("modelopt-nvfp4")))
    assert_same_tensors(dense(path), dense(fixture("modelopt-nvfp4")))


def test_mxfp8_in_whole_tiles_needs_one(tmp_path):
    tensors = {"a.weight": np.ones((128, 128), FP8), "a.weight_scale": np.full((128, 4), 128, "u1")}
    assert_refused(source := folder_of(tmp_path, tensors), "swizzled")
    set_quantisation(source, {"quant_method": "modelopt"})
    assert (dense(source)["a.weight"] == 2).all()


# ---- ModelOpt's fused experts ----


@pytest.mark.parametrize("axis", [1, 2])
def test_a_scale_for_each_channel_of_fused_experts(axis, tmp_path, rng):
    shape = (2, 3, 4)
    scale = rng.random((2, shape[axis]), "f4")
    tensors = {"experts.up": np.ones(shape, FP8), "experts.up_weight_scale": scale}
    source = folder_of(tmp_path, tensors, quant_method="modelopt")
    assert (dense(source)["experts.up"] == np.expand_dims(scale, 3 - axis)).all()
    square = {"experts.up": np.ones((2, shape[axis], shape[axis]), FP8)}
    write(source / "model.safetensors", tensors | square)
    assert_refused(source, "fits no one axis")


def test_fused_experts_packed_along_their_last_axis(tmp_path):
    name, key = "modelopt-fused-experts-nvfp4", "model.layers.0.feed_forward.experts.down_proj"
    stored = read(fixture(name))
    swapped = {k: stored[k].swapaxes(1, 2) for k in (key, f"{key}_weight_scale")}
    found = dense(with_tensors(name, tmp_path, swapped))
    assert np.array_equal(found[key], dense(fixture(name))[key].swapaxes(1, 2))


# ---- Zero points ----


def test_stored_zeros_of_8_mean_9_unless_all_are_and_the_config_says_symmetric(tmp_path):
    name, key = "gptq-sym-zeros-8", f"{DOWN}.weight"
    stored, right = read(fixture(name)), dense(fixture(name))[key]
    one_step = stored[f"{DOWN}.scales"].T.repeat(32, 1).astype("f4")
    (zeros := stored[f"{DOWN}.qzeros"].copy())[-1, -1] -= 1
    source = with_tensors(name, tmp_path, {f"{DOWN}.qzeros": zeros})
    assert np.array_equal(dense(source)[key][:56], (right - one_step)[:56])
    write(source / "model.safetensors", stored)
    set_quantisation(source, {"sym": False})
    assert np.array_equal(dense(source)[key], right - one_step)


def test_unpacked_zero_points_out_of_range(tmp_path):
    tensors = {f"{DOWN}.weight_zero_point": np.full((64, 4), 8, "i1")}
    assert_refused(with_tensors("ct-int4-plain-zero-points", tmp_path, tensors), "not fit 4 bits")


def test_zero_points_under_a_symmetric_config(tmp_path):
    key = f"{DOWN}.weight_zero_point"
    zeros = np.zeros(read(fixture("ct-int4"))[f"{DOWN}.weight_scale"].shape, "i1")
    source = with_tensors("ct-int4", tmp_path, {key: zeros})
    assert_same_tensors(dense(source), dense(fixture("ct-int4")))
    edit_tensors(source / "model.safetensors", lambda t: t.update({key: zeros + 1}))
    assert_refused(source, "not all zeros")


# ---- The others ----


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"act.scales": np.ones(7, "f2")}, r"as many are \[\]"),
        ({"other.weight": np.ones((2, 128), "f2")}, "c_proj.weight', .*other.weight"),
        ({"act.scales": None, "act.scales_inv": np.ones(128, "f2")}, "scales_inv"),
    ],
)
def test_awqs_divisors_need_one_layer_to_follow(changes, message, tmp_path):
    tensors = {f"model.layers.0.mlp.{part}": tensor for part, tensor in changes.items()}
    assert_refused(with_tensors("awq-act-scales", tmp_path, tensors), message)


def test_only_the_pieces_of_a_table_share_its_scale(tmp_path):
    tensors = {"t.part_0.weight": np.ones((2, 2), FP8), "t.weight_scale": np.float32(2)}
    with pytest.raises(fx.FormatError, match="'t.weight_scale' has no quantised weight"):
        fx.load(folder_of(tmp_path, tensors, quant_method="fp8"), allow_unscaled=True)


def test_mimos_slabs_are_counted_by_the_config(tmp_path):
    source = copy_of("fp8-mimo-qkv-slabs", tmp_path)
    (note,) = fx.convert(source, tmp_path / "out", dry_run=True).notes
    assert "4 slabs" in note
    edit_json(source / "config.json", lambda config: config.update(num_key_value_heads=2))
    assert_refused(source, "qkv_proj.weight_scale_inv")


def test_quarks_first_matching_pattern_decides(tmp_path):
    source = copy_of("quark-int4", tmp_path)
    section = json.loads((source / "config.json").read_text())["quantization_config"]
    layers, general = section["layer_quant_config"], section["global_quant_config"]
    layers = {DOWN: layers["*down_proj"], "*q_proj": layers["*q_proj"], "*.ml[p].*": general}
    layers |= {"model.layers.0.self_attn.q_proj": general, "*a" * 200 + "b": {}}
    changes = {"layer_type_quant_config": {"Linear": general}, "global_quant_config": {}}
    set_quantisation(source, changes | {"layer_quant_config": layers})
    assert_converts(source, "quark-int4")


def test_torchaos_other_parts(tmp_path):
    parts = {"qdata": np.ones((2, 2), "i1"), "scale": np.float32([[2], [3]])}
    parts |= {"act_pre_scale": np.float32([1, 10]), "act_quant_scale": np.float32(5)}

    def file():
        fields = {"_type": "Int8Tensor", "_tensor_data_names": list(parts)}
        metadata = {"tensor_names": '["a.w"]', "a.w": json.dumps(fields)}
        return write(tmp_path / "m.safetensors", {f"a._w_{k}": parts[k] for k in parts}, metadata)

    assert_same_tensors(dense(file()), {"a.w": np.float32([[2, 20], [3, 30]])})
    parts["offset"] = np.float32(1)
    with pytest.raises(fx.FormatError, match="_tensor_data_names is .*'offset'"):
        fx.load(file())
