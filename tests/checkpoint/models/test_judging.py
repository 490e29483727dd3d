"""`compare` and `inspect` on a model of each family."""

import numpy as np
import pytest

import floatx as fx
import tiny_models
from files import edit_tensors, read, write_gguf
from floatx.checkpoint.judge.overview import overview

QUERY = "blk.1.attn_q.weight"


def inspected(path):
    return overview(path, raw=False, allow_unscaled=False)


@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_a_file_is_matched_with_its_original(kind, tiny, out):
    summary = fx.convert(tiny(kind), out, to="q8_0")
    result = fx.compare(tiny(kind), out)
    errors = {t.name: t.relative_error for t in result.tensors if t.relative_error}
    assert errors == pytest.approx(summary.errors, rel=1e-4) and max(errors.values()) < 0.01
    assert {t.name for t in result.tensors} | result.unmatched.keys() >= {*fx.load(out)}
    assert all("stands for settings" in why for why in result.unmatched.values())
    assert fx.compare(out, tiny(kind)).relative_error == pytest.approx(result.relative_error, 0.01)

    ours, theirs = inspected(out), inspected(tiny(kind))
    assert ours.llama_cpp == ("yes", []) and "convert can make" in theirs.llama_cpp.reasons[0]
    for fact in ("layers", "experts", "context", "chat_templates"):
        assert getattr(ours.model, fact) == getattr(theirs.model, fact)


def rewritten(model, path, **changes):
    tensors = {name: np.asarray(tensor, "f4") for name, tensor in fx.load(model).items()}
    return write_gguf(path, tensors | changes)


def test_rows_left_in_the_order_of_transformers_show(tiny, out, tmp_path):
    fx.convert(tiny("llama2"), out)
    rows = np.float32(read(tiny("llama2"))["model.layers.1.self_attn.q_proj.weight"])
    result = fx.compare(tiny("llama2"), rewritten(out, tmp_path / "b.gguf", **{QUERY: rows}))
    assert [t.name for t in result.tensors if t.relative_error] == [QUERY]


def test_a_copy_of_tied_embeddings_is_compared_with_them(tiny, out, tmp_path):
    fx.convert(tiny("qwen3"), out)
    doubled = {"output.weight": 2 * np.float32(fx.load(out)["token_embd.weight"])}
    result = fx.compare(tiny("qwen3"), rewritten(out, tmp_path / "b.gguf", **doubled))
    assert (result.tensors[0].name, result.tensors[0].relative_error) == ("output.weight", 1)
    assert "architecture is 'llama', where floatx would write 'qwen3'" in result.notes[1]


def test_what_gguf_does_without_is_listed(copy, out):
    buffer = {"model.rotary_emb.inv_freq": np.ones(8, "f4")}
    edit_tensors((folder := copy("llama2")) / "model.safetensors", lambda t: t.update(buffer))
    fx.convert(folder, out)
    assert fx.compare(folder, out).unmatched.keys() == buffer.keys()


def test_two_folders_take_an_importance_matrix(tiny, tmp_path):
    fx.convert(tiny("llama2"), tmp_path / "fp8", to="fp8")
    even = {f"{QUERY}.in_sum2": np.ones((1, 64), "f4"), f"{QUERY}.counts": np.ones((1, 1), "f4")}
    imatrix = write_gguf(tmp_path / "imatrix.gguf", even)
    plain = fx.compare(tiny("llama2"), tmp_path / "fp8")
    (query,) = (t for t in plain.tensors if t.name == "model.layers.1.self_attn.q_proj.weight")
    result = fx.compare(tiny("llama2"), tmp_path / "fp8", imatrix=imatrix)
    assert result.weighted_error == pytest.approx(query.relative_error, rel=1e-4)
