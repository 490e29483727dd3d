"""The safetensors container, and floatx's own convention within it."""

import hashlib
import json
import os
import struct

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis.extra import numpy as arrays

import floatx as fx
from files import BF16, FP8, assert_same_tensors, read, write
from oracles import sample
from support import DATA, assert_same_bits


def assembled(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def tensor(begin, end, dtype="U8", shape=None):
    shape = [end - begin] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.safetensors"


def test_plain_tensors(path):
    tensors = {
        "scalar": np.array(3, "i8"),
        "empty": np.zeros((0, 4), "f4"),
        "mask": np.array([True, False]),
        "naïve \n name": np.arange(6).reshape(2, 3).astype(BF16),
    }
    checkpoint = fx.load(write(path, tensors, {"note": "é"}))
    assert_same_tensors(dict(checkpoint), tensors)
    assert checkpoint.metadata == {"note": "é"}
    assert "absent" not in checkpoint and checkpoint.get("absent") is None


def test_fp8_with_no_scales_anywhere_is_a_plain_cast(path):
    codes = np.array([[0.5, -448]], FP8)
    assert np.asarray(fx.load(write(path, {"w.weight": codes}))["w.weight"]).tolist() == [
        [0.5, -448]
    ]


def test_unaligned_data(path):
    header = {"a": tensor(0, 1), "b": tensor(1, 5, "F32", [])}
    assert fx.load(assembled(path, header, b"\7" + struct.pack("<f", 1.5)))["b"] == 1.5


def test_an_unknown_dtype_fails_only_when_used(path):
    header = {"a": tensor(0, 3, "F6_E2M3", [4]), "b": tensor(3, 4)}
    checkpoint = fx.load(assembled(path, header, b"\0\0\0\7"))
    assert checkpoint["b"].tolist() == [7]
    with pytest.raises(fx.FormatError, match="'a' has the dtype 'F6_E2M3'"):
        checkpoint["a"]


@pytest.mark.parametrize("raw", [False, True])
def test_f4_counts_values(raw, path):
    assembled(path, {"a": tensor(0, 2, "F4", [1, 4])}, b"\x21\xf7")
    assert np.asarray(fx.load(path, raw=raw)["a"]).tolist() == [[0.5, 1, 6, -6]]


def test_a_tensor_past_4_gib(path):
    assembled(path, {"gap": tensor(0, 2**32), "w": tensor(2**32, 2**32 + 2, "F8_E4M3")})
    with open(path, "r+b") as file:
        file.seek(2**32, os.SEEK_END)
        file.write(np.array([2, -3], FP8).tobytes())
    assert np.asarray(fx.load(path)["w"]).tolist() == [2, -3]


@pytest.mark.parametrize(
    ("header", "n_bytes", "message"),
    [
        ({"a": tensor(0, 4)}, 3, "cut short: its data needs"),
        ({"a": tensor(0, 4)}, 5, "its tensors end at"),
        ({"a": tensor(0, 4), "b": tensor(2, 6)}, 6, "'b' overlaps"),
        ({"a": tensor(0, 4), "b": tensor(5, 6)}, 6, "'b' follows a gap"),
        ({"a": tensor(0, 4, "F32")}, 4, "has 4 bytes, but F32 .4. takes 16"),
        ({"a": tensor(0, 0, shape=[0, 2**70])}, 0, "not by a valid"),
        ({"a": tensor(0, 1, shape=[-1, -1])}, 1, "not by a valid"),
        ({"a": tensor(4, 0, shape=[0])}, 4, "not by a valid"),
        ({"a": tensor(0, 3, "F4", [2, 3])}, 3, "rows are not whole bytes"),
        ({"a": tensor(0, 4, "F4", [2, 2])}, 4, "has 4 bytes, but F4 .2, 2. takes 2"),
        ({"a": None}, 0, "not by a valid"),
        ({"__metadata__": {"a": 1}}, 0, "not a map of strings"),
        (b'{"a": 1, "a": 2}', 0, "'a' occurs twice"),
        (b'{"a": ' + b"[" * 10**5, 0, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_headers(header, n_bytes, message, path):
    with pytest.raises(fx.FormatError, match=message):
        fx.load(assembled(path, header, bytes(n_bytes)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short"),
        (struct.pack("<Q", 99) + b"{}", "cut short: the header needs 107 bytes, and it has 10"),
        (struct.pack("<Q", 2**62) + b"{}", "the limit is"),
        (b"PK\3\4" + bytes(20), "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_other_files(data, message, path):
    path.write_bytes(data)
    with pytest.raises(fx.FormatError, match=message):
        fx.load(path)


@pytest.mark.parametrize("name", fx.formats())
def test_save_keeps_every_format(name, path, rng):
    case = sample(name, 6, 256, rng)
    fx.save(path, {"whole": case.q, "view": case.q[::-2]})
    with safetensors.safe_open(path, "np") as file:
        assert {"whole", "view"} <= set(file.keys())
    checkpoint = fx.load(path)
    assert checkpoint.keys() == {"whole", "view"}
    assert (checkpoint["whole"].format, checkpoint["whole"].nbytes) == (name, case.q.nbytes)
    assert checkpoint["whole"].codebook == case.q.codebook
    assert_same_bits(np.asarray(checkpoint["whole"]), case.expected)
    assert_same_bits(np.asarray(checkpoint["view"]), case.expected[::-2])


def test_a_saved_view_converts_to_its_own_shape(path, rng):
    codes = fx.load(DATA / "checkpoints/awq-gemm/input")["model.layers.0.mlp.down_proj.weight"]
    fx.save(path, {"view": codes[3:9]})
    fx.convert(path, dense := path.with_name("dense.safetensors"), to="float32")
    assert_same_tensors(read(dense), {"view": np.asarray(codes)[3:9]})


def test_codes_and_scales_saved_as_plain_arrays(path):
    tensors = {"a.weight": np.array([[1, 2]], FP8), "a.weight_scale_inv": np.float32([[3]])}
    fx.save(path, tensors)
    assert_same_tensors(dict(fx.load(path)), tensors)
    fx.convert(path, dense := path.with_stem("dense"))
    assert_same_tensors(read(dense), {"a.weight": np.array([[3, 6]], BF16)})


@given(
    array=arrays.arrays(
        arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_save_takes_any_strides_and_byte_order(array, path):
    fx.save(path, {"a": array.T, "a.weight_scale": np.ones(1, "u1")}, metadata={"k": "v"})
    wanted = {
        "a": array.T.astype(array.dtype.newbyteorder("=")),
        "a.weight_scale": np.ones(1, "u1"),
    }
    assert_same_tensors(read(path), wanted)
    assert_same_tensors(dict(fx.load(path)), wanted)
    assert fx.load(path).metadata == {"format": "pt", "k": "v"}


def test_save_takes_pytorch_tensors(path):
    torch = pytest.importorskip("torch")
    x = torch.arange(64.0).reshape(2, 32).bfloat16()
    q = fx.quantize(x, "mxfp8")
    fx.save(path, {"x": x.T, "q": q})
    assert fx.load(path)["x"].tolist() == x.T.tolist()
    assert np.asarray(fx.load(path)["q"]).tolist() == fx.dequantize(q).tolist()


def test_save_over_the_file_that_is_being_read(path):
    fx.save(path, {"a": np.arange(5000)})
    fx.save(path, {"b": fx.load(path)["a"][::-1]})
    assert fx.load(path)["b"].tolist() == list(range(5000))[::-1]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a": np.array(["text"])}, "safetensors cannot hold"),
        ({"a\udc80": np.ones(1)}, "not valid Unicode"),
        ({1: np.ones(1)}, "must be a string"),
        ({"__metadata__": np.ones(1)}, "already taken"),
        ({"q": fx.QArray(b"ab", "int8", scale=2.0), "q:scale": np.ones(1)}, "already taken"),
    ],
)
def test_a_refused_save_keeps_the_old_file(tensors, message, path):
    path.write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=message):
        fx.save(path, tensors)
    assert [p.read_bytes() for p in path.parent.iterdir()] == [b"old"]


@pytest.mark.skipif(os.name != "posix", reason="needs pipes and permission bits")
def test_save_keeps_a_file_private_and_replaces_nothing_but_files(path):
    path.touch(0o600)
    fx.save(path, {"a": np.ones(1)})
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(FileExistsError, match="not a file to replace"):
        fx.save(pipe, {"a": np.ones(1)})
    assert pipe.is_fifo()


def test_a_file_of_version_1():
    """The sample is never to be written again: it stands for the files that users have."""
    checkpoint = fx.load(DATA / "saved-v1.safetensors")
    formats = {name: t.format for name, t in checkpoint.items() if isinstance(t, fx.QArray)}
    assert set(formats.values()) == {
        *("float8_e4m3fn", "nvfp4", "uint4_x2", "q4_k", "rowwise4", "tcq2", "turbo3_tcq"),
        *("gptq", "awq", "packed_int", "bnb4", "bnb8", "mxfp4_transposed"),
    }
    for name in formats:
        assert_same_bits(np.asarray(checkpoint[name]), checkpoint[f"{name}.expected"], name)


def test_every_format_of_version_1():
    """Commit 4c21f95 saved a tensor of each format and a slice of it, with digests of both."""
    checkpoint = fx.load(DATA / "saved-v1-every-format.safetensors")
    assert len({q.format for q in checkpoint.values()}) == 72
    for name, q in checkpoint.items():
        values = np.asarray(q)
        values[np.isnan(values)] = np.nan
        found = [q.format, list(q.shape), hashlib.sha256(values.tobytes()).hexdigest()[:16]]
        assert found == json.loads(checkpoint.metadata[name]), name


def test_files_of_later_versions(path):
    fields = {"format": "q9_z", "options": {"shape": [2]}, "arrays": []}
    description = {"version": 1, "tensors": {"new": fields}}
    tensors = {"new": np.ones(2, "u1"), "old": np.ones(2, "u1")}
    checkpoint = fx.load(write(path, tensors, {"floatx": json.dumps(description)}))
    assert checkpoint["old"].tolist() == [1, 1]
    with pytest.raises(fx.FormatError, match="'new' is 'q9_z', which this floatx lacks"):
        checkpoint["new"]
    newer = write(path.with_stem("newer"), tensors, {"floatx": '{"version": 2}'})
    with pytest.raises(fx.FormatError, match="version 2; this floatx reads 1"):
        fx.load(newer)


@pytest.mark.parametrize(
    "view", [{"a": 1}, [9, [[1, 1]]], [0, [[9, 1]]], [1, [[2, -2]]], [0, [[[], 1]]], [2**70, []]]
)
def test_a_view_outside_its_tensor(view, path):
    fields = {"format": "bnb8", "options": {"shape": [2, 2], "view": view}, "arrays": ["scale"]}
    metadata = {"floatx": json.dumps({"version": 1, "tensors": {"w": fields}})}
    write(path, {"w": np.ones((2, 2), "i1"), "w:scale": np.ones(2, "f4")}, metadata)
    with pytest.raises(fx.FormatError, match="'w' is not valid bnb8"):
        fx.load(path)
