"""GGUF files to other GGUF types, and importance matrices. llama.cpp runs where it is installed."""

import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest

import floatx as fx
from files import write_gguf
from floatx.checkpoint.files import imatrix as _imatrix

TYPES = [n for n, f in fx.formats().items() if f.family == "gguf" and "quantize" in f.verbs]
EXPERTS, QUERY = "blk.0.ffn_up_exps.weight", "blk.0.attn_q.weight"
SHAPES = {
    "token_embd.weight": (4, 256),
    "output.weight": (4, 256),
    "output_norm.weight": (256,),
    "blk.0.ffn_gate_inp.weight": (3, 256),
    "blk.0.ssm_conv1d.weight": (4, 256),
    "blk.0.ffn_up_exps.bias": (3, 256),
    EXPERTS: (3, 2, 256),
    QUERY: (5, 512),
    "blk.0.attn_k.weight": (4, 96),
    "blk.0.attn_v.weight": (4, 40),
}


@pytest.fixture
def tensors(rng):
    return {name: rng.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}


@pytest.fixture
def model(tensors, tmp_path):
    return write_gguf(tmp_path / "model.gguf", tensors, lambda w: w.add_name("tiny"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def formats(path):
    return {n: getattr(t, "format", None) or t.dtype.name for n, t in fx.load(path).items()}


def legacy_imatrix(path, importance, calls=4):
    entries = [
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, vector.size)
        + (vector * max(calls, 1)).astype("<f4").tobytes()
        for name, vector in importance.items()
    ]
    path.write_bytes(struct.pack("<i", len(entries)) + b"".join(entries))
    return path


def gguf_imatrix(path, importance):
    tensors = {}
    for name, vector in importance.items():
        rows = vector.reshape(-1, vector.shape[-1]).astype("f4")
        counts = np.float32([[0 if (row == 1).all() else 2**i] for i, row in enumerate(rows, 1)])
        tensors |= {f"{name}.in_sum2": rows * counts, f"{name}.counts": counts}
    return write_gguf(path, tensors)


@pytest.mark.parametrize("to", TYPES)
def test_every_type(to, model, tensors, out):
    summary, written = fx.convert(model, out, to=to), fx.load(out)
    for name in (QUERY, EXPERTS):
        np.testing.assert_array_equal(written[name].data, fx.quantize(tensors[name], to).data)
        error = np.linalg.norm(tensors[name] - written[name]) / np.linalg.norm(tensors[name])
        assert summary.errors[name] == pytest.approx(error, rel=1e-5)
    assert written.metadata["general.name"] == "tiny"
    assert summary.nbytes == out.stat().st_size
    is_mainline = to.upper() in gguf.GGMLQuantizationType.__members__
    assert [note.partition(";")[0] for note in summary.notes] == (
        [] if is_mainline else [f"mainline llama.cpp cannot load {to}"]
    )


def test_defaults_and_fallbacks(model, tensors, out):
    summary = fx.convert(model, out, to=gguf.GGMLQuantizationType.Q2_K)
    reader = gguf.GGUFReader(out)
    assert {t.name: t.tensor_type.name for t in reader.tensors} == dict.fromkeys(SHAPES, "F32") | {
        **{"token_embd.weight": "Q4_K", "output.weight": "Q6_K", EXPERTS: "Q2_K", QUERY: "Q2_K"},
        "blk.0.attn_k.weight": "IQ4_NL",
    }
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q2_K
    assert summary.fallbacks == {
        "blk.0.attn_k.weight": "is iq4_nl: q2_k needs rows of a multiple of 256, not 96",
        "blk.0.attn_v.weight": "is float32: q2_k needs rows of a multiple of 256, not 40",
    }


def test_tied_embeddings_count_as_the_output_layer(tensors, tmp_path, out):
    del tensors["output.weight"]
    fx.convert(write_gguf(tmp_path / "tied.gguf", tensors), out, to="q4_0")
    assert formats(out)["token_embd.weight"] == "q6_k"


def test_overrides(model, out):
    overrides = {"*attn_q*": "keep", "*gate_inp*": "f16", "blk.*.weight": "q5_0", "output*": "q8_0"}
    fx.convert(model, out, to="q4_k", overrides=overrides)
    assert {
        **{QUERY: "float32", "blk.0.ffn_gate_inp.weight": "float16", EXPERTS: "q5_0"},
        **{"output.weight": "q8_0", "output_norm.weight": "float32", "token_embd.weight": "q4_k"},
    }.items() <= formats(out).items()


def test_a_quantised_source(model, out):
    fx.convert(model, first := out.with_stem("first"), to="q6_k")
    summary = fx.convert(first, out, to="q4_k")
    before, after = fx.load(first), fx.load(out)
    wanted = fx.quantize(np.asarray(before[QUERY]), "q4_k")
    np.testing.assert_array_equal(after[QUERY].data, wanted.data)
    np.testing.assert_array_equal(after["output.weight"].data, before["output.weight"].data)
    assert "output.weight" not in summary.errors
    assert len(summary.notes) == 1 and "errors are measured against it" in summary.notes[0]


@pytest.mark.parametrize("make", [legacy_imatrix, gguf_imatrix])
def test_importance(make, model, tensors, out, rng):
    importance = {QUERY: rng.lognormal(size=512), EXPERTS: rng.lognormal(size=(3, 1, 256))}
    importance[EXPERTS][1] = 1  # an expert that met no token
    summary = fx.convert(model, out, to="q3_k", imatrix=make(out.with_name("any"), importance))
    for name, vector in importance.items():
        wanted = fx.quantize(tensors[name], "q3_k", importance=vector).data
        assert not np.array_equal(wanted, fx.quantize(tensors[name], "q3_k").data)
        np.testing.assert_array_equal(fx.load(out)[name].data, wanted)
    assert summary.fallbacks["output.weight"] == "is not in the importance matrix"


@pytest.mark.parametrize("make", [legacy_imatrix, gguf_imatrix])
@pytest.mark.parametrize(
    ("importance", "message"),
    [
        ({QUERY: np.full(256, 2.0)}, "has 256 values.* needs 1 x 512"),
        ({EXPERTS: np.full(256, 2.0)}, "needs 3 x 256"),
        ({QUERY: np.r_[np.ones(511), -1]}, "importance -1.0 at 511"),
        ({QUERY: np.r_[np.nan, np.ones(511)]}, "importance nan at 0"),
        ({"other.weight": np.ones(512)}, "none of the model's tensors"),
    ],
)
def test_importance_that_does_not_fit(make, importance, message, model, out):
    with pytest.raises(ValueError, match=message):
        fx.convert(
            model, out, to="q4_k", imatrix=make(out.with_name("m"), importance), dry_run=True
        )


def test_one_count_for_all_the_matrices_of_a_dense_weight(model, tensors, out, rng):
    importance = rng.lognormal(size=(3, 256)).astype("f4")
    parts = {f"{EXPERTS}.in_sum2": importance * 8, f"{EXPERTS}.counts": np.float32([[8]])}
    fx.convert(model, out, to="q3_k", imatrix=write_gguf(out.with_name("imatrix"), parts))
    wanted = fx.quantize(tensors[EXPERTS], "q3_k", importance=importance[:, None])
    np.testing.assert_array_equal(fx.load(out)[EXPERTS].data, wanted.data)


def test_files_that_are_no_importance_matrix(model, out):
    path = legacy_imatrix(out.with_name("imatrix.dat"), {"w": np.ones(3)})
    whole = path.read_bytes()
    cuts = [whole[:size] for size in range(len(whole))]
    for data in (*cuts, b"some text", b"\xff" * 20, model.read_bytes()):
        path.write_bytes(data)
        with pytest.raises(fx.FormatError, match="cut short|not an importance matrix"):
            fx.convert(model, out, to="q4_k", imatrix=path)


def test_no_resuming_with_other_importance(model, out):
    def stop(done, total):
        raise KeyboardInterrupt

    imatrix = legacy_imatrix(out.with_name("imatrix.dat"), {QUERY: np.ones(512)})
    with pytest.raises(KeyboardInterrupt):
        fx.convert(model, out, to="q4_k", imatrix=imatrix, progress=stop)
    with pytest.raises(FileExistsError, match="importance matrix"):
        fx.convert(model, out, to="q4_k")


def test_a_value_too_large_for_the_type(tensors, tmp_path, out):
    tensors[QUERY][3, 7] = 1e9
    with pytest.raises(ValueError, match="attn_q.weight' cannot be q4_0.*too large"):
        fx.convert(write_gguf(tmp_path / "m.gguf", tensors), out, to="q4_0")
    assert [path.name for path in tmp_path.iterdir()] == ["m.gguf"]


def test_gguf_types_need_a_gguf_file(model, tmp_path):
    with pytest.raises(ValueError, match="to a new .gguf file"):
        fx.convert(model, tmp_path / "out.safetensors", to="q4_k")


def tiny_llama(path, rng):
    def fill(writer):
        writer.add_context_length(64), writer.add_embedding_length(256), writer.add_block_count(1)
        writer.add_feed_forward_length(256), writer.add_head_count(4)
        writer.add_layer_norm_rms_eps(1e-5), writer.add_tokenizer_model("llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256))])
        writer.add_token_types([2, 3, 3] + [6] * 256)

    layers = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (259, 256), **{f"blk.0.{layer}": (256, 256) for layer in layers}}
    tensors = {name: rng.normal(0, 0.1, shape).astype("f2") for name, shape in shapes.items()}
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[norm] = np.ones(256, "f4")
    return write_gguf(path, {f"{name}.weight": tensor for name, tensor in tensors.items()}, fill)


@pytest.mark.skipif(not shutil.which("llama-imatrix"), reason="llama.cpp is not installed")
def test_with_llama_cpp(tmp_path, rng, monkeypatch):
    def llama(command):
        subprocess.run(f"llama-{command}".split(), capture_output=True, check=True)

    def activations(model, kind="gguf"):
        """Their mean squares at the last matrix, to which all the others lead."""
        llama(
            f"imatrix -m {model}.gguf -f text -c 64 -t 1 -o i-{model}.{kind} --output-format {kind}"
        )
        return _imatrix.read(f"i-{model}.{kind}").weights["blk.0.ffn_down.weight"].of(0, 256)

    def distance(a, b):
        return np.linalg.norm(a - b) / np.linalg.norm(b)

    monkeypatch.chdir(tmp_path)
    tiny_llama(tmp_path / "f16.gguf", rng)
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    exact = activations("f16")
    assert distance(activations("f16", "dat"), exact) < 1e-5

    fx.convert("f16.gguf", "ours.gguf", to="q3_k", imatrix="i-f16.gguf")
    llama("quantize --imatrix i-f16.gguf f16.gguf theirs.gguf q3_k_s 1")
    assert formats("ours.gguf") == formats("theirs.gguf")
    ours, theirs = activations("ours"), activations("theirs")
    assert 0 < distance(ours, exact) < 1.5 * distance(theirs, exact)

    # llama.cpp rounds activations to int8 for a quantised matrix, and that is all that differs.
    fx.convert("theirs.gguf", "dense.gguf", to="float32")
    assert distance(activations("dense"), theirs) < 0.2 * distance(theirs, exact)
