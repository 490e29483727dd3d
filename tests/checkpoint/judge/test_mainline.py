"""The verdict on each of a tiny model's faults, held against llama.cpp itself."""

import os
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest

import floatx as fx
from floatx.checkpoint.contents import read_contents
from floatx.checkpoint.files import llama_cpp as known
from floatx.checkpoint.judge.mainline import verdict
from oracles import llama_cpp

TOKENS, WIDTH = ["a", "b", "ab", "Ċ", "<|endoftext|>"], 32
PREFIX = "tokenizer.ggml."
KEYS = {
    **{"general.architecture": "llama", "llama.context_length": 256, "llama.block_count": 1},
    **{"llama.embedding_length": WIDTH, "llama.feed_forward_length": WIDTH},
    **{"llama.attention.head_count": 1, "llama.attention.layer_norm_rms_epsilon": 1e-5},
    **{PREFIX + "model": "gpt2", PREFIX + "pre": "gpt-2", PREFIX + "merges": ["a b"]},
    **{PREFIX + "tokens": TOKENS, PREFIX + "bos_token_id": 4, PREFIX + "eos_token_id": 4},
}
SQUARE, VECTOR = np.eye(WIDTH, dtype="f4"), np.ones(WIDTH, "f4")
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
TENSORS = {
    "token_embd.weight": SQUARE[: len(TOKENS)],
    **{f"{name}_norm.weight": VECTOR for name in ("output", "blk.0.attn", "blk.0.ffn")},
    **{f"blk.0.{name}.weight": SQUARE for name in MATRICES},
}
UP = "blk.0.ffn_up.weight"
KIND = gguf.GGUFValueType

# What changes, where None removes; the answer; and a part of the reason.
CASES = {
    "sound": ({}, "yes", None),
    "untied": ({"output.weight": TENSORS["token_embd.weight"]}, "yes", None),
    "no pre": ({PREFIX + "pre": None}, "yes", "split wrongly"),
    "architecture": ({"general.architecture": "flux"}, "no", "architecture 'flux' is unknown"),
    "no architecture": ({"general.architecture": None}, "no", "names no architecture"),
    "projector": ({"general.architecture": "clip"}, "no", "--mmproj"),
    "no context": ({"llama.context_length": None}, "no", "lacks llama.context_length"),
    "no epsilon": ({"llama.attention.layer_norm_rms_epsilon": None}, "no", "lacks"),
    "signed": ({"llama.block_count": (1, KIND.INT32)}, "no", "is i32, not u32"),
    "whole base": ({"llama.rope.freq_base": 10000}, "no", "is u32, not f32"),
    "nested": ({"x": [[1], [2]]}, "no", "array of arrays"),
    "no tokenizer": ({PREFIX + "model": None}, "no", "no tokenizer"),
    "tokenizer": ({PREFIX + "model": "mine"}, "no", "tokenizer 'mine' is unknown"),
    "pre": ({PREFIX + "pre": "mine"}, "no", "pre-tokenizer 'mine' is unknown"),
    "no merges": ({PREFIX + "merges": None}, "no", "lacks tokenizer.ggml.merges"),
    "signed id": ({PREFIX + "eos_token_id": (4, KIND.INT32)}, "no", "is i32, not u32"),
    "twice": ({PREFIX + "tokens": [*TOKENS[:-1], "a"]}, "no", "'a' occurs twice"),
    "more tokens": ({PREFIX + "tokens": [*TOKENS, "c"]}, "no", "6 tokens for 5 rows"),
    "few types": ({PREFIX + "token_type": [1]}, "no", "1 items for 5 tokens"),
    "named Phi-3": ({"general.name": "my-phi3"}, "no", "Phi-3"),
    "missing": ({UP: None}, "no", f"'{UP}' is missing"),
    "no embeddings": ({"token_embd.weight": None}, "no", "is missing"),
    "layers": ({"llama.block_count": 2**30}, "no", "11 tensors for"),
    "shape": ({UP: SQUARE[:8]}, "no", "has shape (8, 32)"),
    "half norm": ({"output_norm.weight": VECTOR.astype("f2")}, "no", "not float32"),
    "long name": ({"x" * 64: VECTOR}, "no", "longer than 63 bytes"),
    "five axes": ({"x": VECTOR.reshape(2, 2, 2, 2, 2)}, "no", "more than 4 axes"),
    "extra": ({"blk.0.x.weight": VECTOR}, "maybe", "no place for 'blk.0.x.weight'"),
    "integers": ({UP: SQUARE.astype("i4")}, "maybe", "may not compute"),
    "unread setting": ({"llama.attention.scale": 0.5}, "maybe", "cannot check its tensors"),
}


def write(path, changes):
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for name, value in (KEYS | TENSORS | changes).items():
        if isinstance(value, np.ndarray):
            writer.add_tensor(name, value)
        elif isinstance(value, tuple):
            writer.add_key_value(name, *value)
        elif value is not None:
            kind = KIND.UINT32 if isinstance(value, int) else KIND.get_type(value)
            writer.add_key_value(name, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def judged(path):
    return verdict(read_contents(path))


def runs(path):
    if not shutil.which("llama-debug"):
        pytest.skip("llama.cpp's llama-debug is not installed")
    command = ["llama-debug", "-m", path, "-p", "ab", "-c", "256", "-t", "1", "--no-warmup"]
    environment = {**os.environ, "GGML_NO_BACKTRACE": "1"}
    return not subprocess.run(
        command, capture_output=True, cwd=path.parent, env=environment
    ).returncode


@pytest.mark.parametrize("case", CASES)
def test_verdict(case, tmp_path):
    changes, answer, reason = CASES[case]
    loads, reasons = judged(write(tmp_path / "m.gguf", changes))
    assert loads == answer
    assert reason in " ".join(reasons) if reason else not reasons


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][1] != "maybe"])
def test_llama_cpp_agrees(case, tmp_path):
    changes, answer, _ = CASES[case]
    assert runs(write(tmp_path / "m.gguf", changes)) == (answer == "yes")


def test_another_family_is_not_vouched_for(tmp_path):
    keys = {key.replace("llama.", "olmo."): value for key, value in KEYS.items()}
    path = write(tmp_path / "m.gguf", keys | {"general.architecture": "olmo"})
    assert judged(path) == ("maybe", ["it knows olmo, whose tensors floatx cannot check"])


def edit_entry(path, name, at, value):
    """`at` counts the bytes after the name of a matrix: its type is at 20, and its offset at 24."""
    data = bytearray(path.read_bytes())
    start = data.index(name.encode()) + len(name) + at
    old, data[start : start + len(value)] = bytes(data[start : start + len(value)]), value
    path.write_bytes(data)
    return old


@pytest.mark.parametrize(
    ("number", "reason"),
    [(31, "type 31 is unknown"), (99, "type 99 is unknown"), (133, "only ik_llama.cpp has q6_0")],
)
def test_a_foreign_type(number, reason, tmp_path):
    edit_entry(path := write(tmp_path / "m.gguf", {}), UP, 20, bytes([number]))
    assert reason in judged(path).reasons[0]
    assert not runs(path)


def test_data_out_of_order(tmp_path):
    path, down = write(tmp_path / "m.gguf", {}), "blk.0.ffn_down.weight"
    edit_entry(path, UP, 24, edit_entry(path, down, 24, edit_entry(path, UP, 24, bytes(8))))
    assert "does not follow" in judged(path).reasons[0]
    assert not runs(path)


def test_a_split_model_needs_its_first_part(tmp_path):
    source = write(tmp_path / "m.gguf", {})
    summary = fx.convert(source, tmp_path / "s.gguf", to="float32", split_max_size=12_000)
    first, second, *_ = sorted(summary.files)
    assert judged(tmp_path / first) == ("yes", [])
    assert judged(tmp_path / second) == ("yes", [f"it must be given the first part, {first}"])
    assert runs(tmp_path / first) and not runs(tmp_path / second)


def test_the_names_are_those_of_its_source():
    def found(pattern, name):
        return re.findall(pattern, (llama_cpp.source() / name).read_text("utf-8"), re.MULTILINE)

    names = found(r'{ LLM_ARCH_\w+,\s*"([^"(]+)"', "src/llama-arch.cpp")
    assert {*names} == known.ARCHITECTURES
    assert {*found('tokenizer_model == "(.+?)"', "src/llama-vocab.cpp")} == known.TOKENIZERS
    assert {*found('tokenizer_pre == "(.+?)"', "src/llama-vocab.cpp")} == known.PRE_TOKENIZERS
    numbers = found(r"^ +GGML_TYPE_(?!COUNT)\w+ += (\d+)", "ggml/include/ggml.h")
    assert {*map(int, numbers)} == known.TYPES
    labels = found(r"^ +LLAMA_FTYPE_(?:ALL|MOSTLY)_(\w+) += (\d+)", "include/llama.h")
    assert {int(number): label for label, number in labels} == known.LABELS
