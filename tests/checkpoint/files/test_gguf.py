"""GGUF files, as the gguf package writes and reads them."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import floatx as fx
from files import BF16, assert_same_tensors, read, write_gguf
from support import DATA, assert_same_bits

VECTORS = {name: np.load(DATA / "gguf" / f"{name}.npz") for name in ("q4_k", "q8_0", "iq4_ks")}
NORM, HALF = np.arange(5, dtype="f4"), np.arange(6, dtype="f2").reshape(2, 3)
TENSORS = {
    "blk.0.ffn_up_exps.weight": (VECTORS["q4_k"]["packed"][:4].reshape(2, 2, -1), "Q4_K"),
    "output_norm.weight": NORM,
    "token_embd.weight": (VECTORS["q8_0"]["packed"][:4], "Q8_0"),
    "half": HALF,
    "ids": np.arange(3, dtype="i4"),
}
VALUES = TENSORS | {
    "blk.0.ffn_up_exps.weight": VECTORS["q4_k"]["expected"][:4].reshape(2, 2, -1),
    "token_embd.weight": VECTORS["q8_0"]["expected"][:4],
}


def fill(writer):
    writer.add_token_list(["a", "é", ""])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_float32("number", 1.5)
    writer.add_bool("flag", True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_S)


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "model.gguf", TENSORS, fill)


def values(path):
    return {name: np.asarray(tensor) for name, tensor in fx.load(path).items()}


def string(text):
    return struct.pack("<Q", len(text)) + text


def assembled(path, tensors=(), keys=(), data=b"", counts=None):
    """What the gguf package refuses to write. A tensor is its name, sizes, type and offset."""
    table = [
        string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)
        for name, sizes, kind, offset in tensors
    ]
    head = b"GGUF" + struct.pack("<IQQ", 3, *(counts or (len(table), len(keys))))
    head += b"".join([*keys, *table])
    path.write_bytes(head + bytes(-len(head) % 32) + data)
    return path


def test_tensors_and_metadata(model):
    checkpoint = fx.load(model)
    assert list(checkpoint) == list(TENSORS)
    assert_same_tensors(values(model), VALUES)
    assert checkpoint.metadata == {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": ["a", "é", ""],
        "nested": [[1, 2], [3]],
        "number": 1.5,
        "flag": True,
        "general.file_type": 14,
    }


def test_tensors_are_read_only_views_that_outlive_the_checkpoint(model):
    data = fx.load(model)["token_embd.weight"].data
    assert not data.flags.owndata and not data.flags.writeable
    np.testing.assert_array_equal(data, VECTORS["q8_0"]["packed"][:4])


@pytest.mark.parametrize("alignment", [8, 4096])
def test_custom_alignment(alignment, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", TENSORS, lambda w: w.add_custom_alignment(alignment))
    assert_same_tensors(values(path), VALUES)
    fx.convert(path, tmp_path / "b.gguf", to="float32")
    assert gguf.GGUFReader(tmp_path / "b.gguf").alignment == max(alignment, 32)
    assert_same_tensors(values(tmp_path / "b.gguf"), VALUES | {"half": HALF.astype("f4")})


def test_row_prefixes_and_unknown_types(tmp_path):
    packed = VECTORS["iq4_ks"]["packed"].tobytes()
    tensors = [(b"new", [256], 999, 0), (b"ks", [512, 8], 144, 64)]
    path = assembled(tmp_path / "m.gguf", tensors, data=bytes(64) + packed)
    checkpoint = fx.load(path)
    assert list(checkpoint) == ["new", "ks"]
    assert_same_bits(np.asarray(checkpoint["ks"]), VECTORS["iq4_ks"]["expected"])
    with pytest.raises(fx.FormatError, match="'new' has the GGUF type 999"):
        checkpoint["new"]
    with pytest.raises(fx.FormatError, match="'new' has the GGUF type 999"):
        fx.convert(path, tmp_path / "out.safetensors")
    assert list(tmp_path.iterdir()) == [path]


def test_split_files(tmp_path):
    write_gguf(tmp_path / "m.gguf", TENSORS, fill, split_max_tensors=2)
    parts = sorted(tmp_path.iterdir())
    for part in parts:
        assert_same_tensors(values(part), VALUES)
        assert fx.load(part).metadata["number"] == 1.5
    fx.convert(parts[0], tmp_path / "whole.gguf")
    whole = gguf.GGUFReader(tmp_path / "whole.gguf")
    assert len(whole.tensors) == 5 and "split.count" not in whole.fields

    parts[1].unlink()
    with pytest.raises(fx.FormatError, match="m-00002-of-00003.gguf, part 2 of 3, is missing"):
        fx.load(parts[0])
    with pytest.raises(fx.FormatError, match="one of 3 parts"):
        fx.load(parts[0].rename(tmp_path / "renamed.gguf"))


def test_big_endian(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"a": NORM.copy()}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(fx.FormatError, match="big-endian"):
        fx.load(path)


def test_to_safetensors(model, tmp_path):
    fx.convert(model, tmp_path / "out.safetensors")
    narrowed = ("blk.0.ffn_up_exps.weight", "token_embd.weight", "half")
    wanted = VALUES | {name: VALUES[name].astype(BF16) for name in narrowed}
    assert_same_tensors(read(tmp_path / "out.safetensors"), wanted)


def test_to_dense_gguf(model, tmp_path):
    fx.convert(model, tmp_path / "out.gguf", to="float16")
    tensors = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    narrowed = ("blk.0.ffn_up_exps.weight", "token_embd.weight")
    assert_same_tensors(tensors, VALUES | {name: VALUES[name].astype("f2") for name in narrowed})
    metadata = fx.load(tmp_path / "out.gguf").metadata
    assert metadata == fx.load(model).metadata | {"general.file_type": 1}


@pytest.mark.parametrize("tensor", [(b"n" * 64, [1], 0, 0), (b"n", [1] * 5, 0, 0)])
def test_a_note_on_what_llama_cpp_cannot_load(tensor, tmp_path):
    path = assembled(tmp_path / "m.gguf", [tensor], data=bytes(32))
    (note,) = fx.convert(path, tmp_path / "out.gguf").notes
    assert "not for llama.cpp" in note
    assert_same_tensors(values(tmp_path / "out.gguf"), values(path))


def test_q2_0_is_judged_by_the_whole_file(tmp_path):
    """The first tensor has room for either size of group."""
    tensors = [(b"a", [128], 42, 0), (b"b", [2048], 42, 64)]
    assert list(fx.load(assembled(tmp_path / "m.gguf", tensors, data=bytes(64 + 576)))) == [
        "a",
        "b",
    ]
    for size, message in {
        544: "'b' is Q2_0 with the older groups of 128",
        500: "cut short",
    }.items():
        with pytest.raises(fx.FormatError, match=message):
            fx.load(assembled(tmp_path / "m.gguf", tensors, data=bytes(64 + size)))


def test_every_cut(model):
    whole = model.read_bytes().rstrip(b"\0")
    for size in [*range(700), *range(700, len(whole), 101)]:
        model.write_bytes(whole[:size])
        with pytest.raises(
            fx.FormatError, match=f"cut short.* needs \\d+ bytes, and it has {size}"
        ):
            fx.load(model)


def array(kind, count):
    return struct.pack("<IQ", kind, count)


KEY = string(b"k") + struct.pack("<I", 9)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"counts": (2**63, 0)}, "claims 9223372036854775808 tensors"),
        ({"counts": (0, 2**40)}, "metadata keys; the limit"),
        ({"counts": (10**6, 0)}, "cut short"),
        ({"keys": [struct.pack("<Q", 2**50) + bytes(9)]}, "bytes for a name"),
        ({"keys": [string(b"\xff") + bytes(9)]}, "not UTF-8"),
        ({"keys": [KEY + array(8, 2**60)]}, "past the limit"),
        ({"keys": [KEY + array(8, 8 * 10**6)]}, "cut short"),
        ({"keys": [KEY + array(12, 8 * 10**6)]}, "cut short"),
        ({"keys": [KEY + array(8, 2) + struct.pack("<Q", 2**64 - 1)]}, "cut short"),
        ({"keys": [KEY + array(9, 1) * 5000]}, "nests arrays"),
        ({"keys": [KEY + array(77, 1)]}, "unknown value type 77"),
        ({"keys": [KEY + array(0, 0)] * 2}, "'k' occurs twice"),
        ({"keys": [string(b"general.alignment") + struct.pack("<II", 4, 0)]}, "power of two"),
        ({"keys": [string(b"split.count") + struct.pack("<If", 6, 2)]}, "not an integer"),
        ({"tensors": [(b"a", [16], 0, 0), (b"b", [8], 0, 32)], "data": bytes(64)}, "overlaps"),
        ({"tensors": [(b"a", [1], 0, 0), (b"a", [1], 0, 32)], "data": bytes(64)}, "twice"),
        ({"tensors": [(b"a", [1], 0, 4)], "data": bytes(64)}, "multiple of 32"),
        ({"tensors": [(b"a", [1], 0, 2**63)]}, "cut short"),
        ({"tensors": [(b"a", [2**32, 2**32], 0, 0)]}, "impossible sizes"),
        ({"tensors": [(b"a", [1] * 17, 0, 0)]}, "17 axes"),
        ({"tensors": [(b"a", [33], 8, 0)], "data": bytes(64)}, "multiple of 32 values"),
    ],
)
def test_absurd_headers(parts, message, tmp_path):
    path = assembled(tmp_path / "m.gguf", **parts)
    fx.load(DATA / "saved-v1.safetensors")  # for its imports
    tracemalloc.start()
    with pytest.raises(fx.FormatError, match=message):
        fx.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
    ],
)
def test_other_files(text, message, tmp_path):
    (tmp_path / "m.gguf").write_bytes(text)
    with pytest.raises(fx.FormatError, match=message):
        fx.load(tmp_path / "m.gguf")


@given(changes=st.dictionaries(st.integers(0, 520), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_header_loads_or_is_refused(model, changes):
    data = np.fromfile(model, np.uint8)
    data[list(changes)] = list(changes.values())
    data.tofile(damaged := model.with_name("damaged.gguf"))
    try:
        checkpoint = fx.load(damaged)
        assert len(checkpoint.metadata) < 9
        assert sum(np.asarray(tensor).size for tensor in checkpoint.values()) < 8 * data.size
    except fx.FormatError as error:
        assert "damaged.gguf" in str(error)
