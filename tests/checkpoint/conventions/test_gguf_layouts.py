"""GGUF files that say more than their table of tensors does: second scales, and true shapes."""

import pickle
import shutil
import subprocess

import gguf
import numpy as np
import pytest

import floatx as fx
from files import assert_same_tensors, read, write_gguf
from support import DATA

LAYOUTS = DATA / "layouts"
NVFP4, COMFY = "gguf-nvfp4-scale", "gguf-comfy-orig-shape"
READABLE = [NVFP4, COMFY, "gguf-scale-parameters", "gguf-long-names-5-axes"]
KEY, ONE = "comfy.gguf.orig_shape.", np.float32([1])


def fixture(name):
    return LAYOUTS / name / "input" / "model.gguf"


def dense(path):
    def decoded(tensor):
        if isinstance(tensor, fx.QArray):
            return fx.dequantize(tensor, dtype="bfloat16")
        return tensor.astype("bfloat16") if tensor.dtype == np.float16 else tensor

    return {name: decoded(tensor) for name, tensor in fx.load(path).items()}


def table(path):
    return {t.name: (t.tensor_type.name, t.data) for t in gguf.GGUFReader(path).tensors}


def edited(folder, changes):
    """The NVFP4 fixture's tensors, without those that `changes` has None for."""
    tensors = {name: (data, kind) for name, (kind, data) in table(fixture(NVFP4)).items()} | changes
    return write_gguf(folder / "m.gguf", {n: t for n, t in tensors.items() if t is not None})


def assert_refused(path, message, folder):
    before = set(folder.iterdir())
    with pytest.raises(fx.FormatError, match=message):
        dict(fx.load(path))
    for name in ("out.safetensors", "out.gguf"):
        with pytest.raises(fx.FormatError, match=message):
            fx.convert(path, folder / name)
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize("name", READABLE)
def test_load_convert_and_save(name, tmp_path):
    wanted = read(LAYOUTS / name / "expected.safetensors")
    assert_same_tensors(dense(fixture(name)), wanted)
    fx.convert(fixture(name), tmp_path / "out.safetensors")
    assert_same_tensors(read(tmp_path / "out.safetensors"), wanted)
    fx.convert(fixture(name), tmp_path / "out.gguf")
    assert_same_tensors(dense(tmp_path / "out.gguf"), wanted)
    fx.save(tmp_path / "saved.safetensors", pickle.loads(pickle.dumps(fx.load(fixture(name)))))
    assert_same_tensors(dense(tmp_path / "saved.safetensors"), wanted)


def test_q2_0_with_wide_groups(tmp_path):
    word = (LAYOUTS / "gguf-q2_0-wide-groups" / "refuse.txt").read_text().strip()
    assert_refused(fixture("gguf-q2_0-wide-groups"), f"older groups of {word}", tmp_path)


@pytest.mark.parametrize("name", [NVFP4, COMFY])
def test_raw_is_as_stored(name):
    shapes = {t.name: tuple(t.shape[::-1]) for t in gguf.GGUFReader(fixture(name)).tensors}
    assert {key: t.shape for key, t in fx.load(fixture(name), raw=True).items()} == shapes


def test_only_a_weight_that_stays_nvfp4_keeps_its_scales(tmp_path):
    out, before = tmp_path / "out.gguf", table(fixture(NVFP4))
    summary = fx.convert(fixture(NVFP4), out, to="q8_0", overrides={"*ffn_up_exps*": "keep"})
    after, kept = table(out), [name for name in before if "ffn_up_exps" in name]
    assert {name for name in after if name.endswith("scale")} < set(kept)
    assert_same_tensors(*({name: t[name][1] for name in kept} for t in (after, before)))
    assert set(summary.dropped) == {n for n in before if "input_scale" in n} - set(kept)
    for name, weight in fx.load(fixture(NVFP4)).items():
        if after[name][0] == "Q8_0":
            wanted = gguf.quantize(np.asarray(weight, "f4"), gguf.GGMLQuantizationType.Q8_0)
            np.testing.assert_array_equal(after[name][1], wanted)
    assert after["blk.0.ffn_down_exps.weight"][0] == "Q8_0"


@pytest.mark.skipif(not shutil.which("llama-bench"), reason="llama.cpp is not installed")
@pytest.mark.parametrize("overrides", [{}, {"output.weight": "keep"}], ids=str)
def test_llama_cpp_accepts_the_tensors_that_remain(overrides, tmp_path):
    fx.convert(fixture(NVFP4), tmp_path / "out.gguf", to="float32", overrides=overrides)
    command = ["llama-bench", "-m", tmp_path / "out.gguf", *["-p", "4", "-n", "0", "-r", "1"]]
    result = subprocess.run([*command, "-t", "1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_other_spelling_of_the_scale(tmp_path):
    scale = table(fixture(NVFP4))["output.scale"][1]
    path = edited(tmp_path, {"output.scale": None, "output.weight.scale": scale})
    assert_same_tensors(dense(path), dense(fixture(NVFP4)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output.scale": ONE * np.nan}, "'output.scale' is nan"),
        ({"blk.0.ffn_up_exps.scale": np.float32([1, np.inf])}, "exps.scale' is inf"),
        ({"blk.0.ffn_up_exps.scale": np.ones(3, "f4")}, r"exps.scale' is float32 of shape \(3,\)"),
        ({"output.scale": np.ones(32, "f4")}, "'output.scale' is float32 of shape"),
        ({"output.scale": np.int32([1])}, "'output.scale' is int32"),
        ({"output.weight.scale": ONE}, "a second scale for 'output.weight'"),
        ({"output.scale": None, "output.scale2": ONE}, "'output.scale2' lies beside"),
        ({"token_embd.weight_scale_inv": ONE}, "'token_embd.weight_scale_inv' lies beside"),
    ],
)
def test_scales_that_cannot_be_used(changes, message, tmp_path):
    assert_refused(edited(tmp_path, changes), message, tmp_path)


@pytest.mark.parametrize("scale", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["out.safetensors", "out.gguf"])
def test_a_block_whose_scale_is_not_finite(name, scale, tmp_path):
    blocks = gguf.quantize(np.ones((2, 64), "f4"), gguf.GGMLQuantizationType.Q8_0)
    blocks[1, 34:36].view("f2")[:] = scale
    path = write_gguf(tmp_path / "m.gguf", {"w": (blocks, "Q8_0")})
    with pytest.raises(fx.FormatError, match=r"'w' has a block with no usable scale.*\[1, 32\]"):
        fx.convert(path, tmp_path / name)
    assert list(tmp_path.iterdir()) == [path]


def test_reshaped_tensors_are_encoded_in_their_stored_shapes(tmp_path):
    summary = fx.convert(fixture(COMFY), out := tmp_path / "out.gguf", to="q5_k")
    assert not summary.fallbacks and table(out)["input_blocks.4.1.proj_in.weight"][0] == "Q5_K"
    before, after = fx.load(fixture(COMFY)), fx.load(out)
    for name, error in summary.errors.items():
        a, b = np.asarray(before[name], "f4"), np.asarray(after[name])
        assert np.linalg.norm(a - b) / np.linalg.norm(a) == pytest.approx(error, rel=1e-4)


def test_true_rows_of_whole_blocks_stay_packed(tmp_path, rng):
    q = fx.quantize(rng.normal(size=(3, 256)), "q8_0")
    path = write_gguf(
        tmp_path / "m.gguf", {"w": (q.data, "Q8_0")}, lambda w: w.add_array(KEY + "w", [2, 6, 64])
    )
    assert fx.load(path)["w"].format == "q8_0"
    np.testing.assert_array_equal(fx.load(path)["w"], np.asarray(q).reshape(2, 6, 64))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("w", [16, 15], "a shape of 256 values"),
        ("w", [-16, -16], "a shape of 256 values"),
        ("w", [16.0, 16.0], "INT32"),
        ("v", [16, 16], "names no tensor"),
    ],
)
def test_true_shapes_that_cannot_be_used(name, shape, message, tmp_path):
    tensors = {"w": np.ones((1, 256), "f4")}
    path = write_gguf(tmp_path / "m.gguf", tensors, lambda w: w.add_array(KEY + name, shape))
    assert_refused(path, message, tmp_path)
