"""llama-quantize's mixes. It is the judge, where it is installed."""

import re
import struct
from typing import NamedTuple

import gguf
import numpy as np
import pytest

import floatx as fx
import tiny_models
from files import write_gguf
from floatx._cli import main
from floatx.checkpoint.convert.mixes import MIXES
from oracles import llama_cpp

pytestmark = pytest.mark.filterwarnings("ignore:.*without an importance matrix")


class Layout(NamedTuple):
    layers: int = 12
    kv_heads: int = 8
    experts: int = 0
    width: int = 256
    hidden: int = 256
    is_tied: bool = False
    is_fused: bool = False

    def write(self, path):
        """Matrices have two rows, as llama-quantize does not check their shapes."""

        def fill(writer):
            writer.add_context_length(64), writer.add_embedding_length(self.width)
            writer.add_block_count(self.layers), writer.add_feed_forward_length(self.hidden)
            writer.add_head_count(8), writer.add_head_count_kv(self.kv_heads)
            writer.add_layer_norm_rms_eps(1e-5), writer.add_tokenizer_model("none")
            writer.add_vocab_size(2)
            if self.experts:
                writer.add_expert_count(self.experts), writer.add_expert_used_count(2)

        stack, suffix = ((self.experts,), "_exps") if self.experts else ((), "")
        attention = ["qkv", "output"] if self.is_fused else ["q", "k", "v", "output"]
        layer = {f"attn_{name}": (2, self.width) for name in attention}
        layer |= {f"ffn_{name}{suffix}": (*stack, 2, self.width) for name in ("gate", "up")}
        layer |= {f"ffn_down{suffix}": (*stack, 2, self.hidden), "attn_norm": (self.width,)}
        layer |= {"ffn_gate_inp": (self.experts, self.width)} if self.experts else {}
        shapes = dict.fromkeys(["token_embd", "output"][: 2 - self.is_tied], (2, self.width))
        shapes |= {f"blk.{i}.{name}": s for i in range(self.layers) for name, s in layer.items()}
        rng = np.random.default_rng(0)
        tensors = {f"{n}.weight": rng.normal(size=shapes[n]).astype("f4") for n in sorted(shapes)}
        return write_gguf(path, tensors, fill)


LAYOUTS = {
    "dense": Layout(layers=17),
    "grouped heads, tied": Layout(kv_heads=2, is_tied=True),
    "fused": Layout(layers=5, is_fused=True),
    "4 experts": Layout(layers=9, experts=4),
    "8 experts": Layout(kv_heads=4, experts=8),
    "80 layers": Layout(layers=80, kv_heads=4, is_fused=True),
    "narrow": Layout(layers=8, width=96),
}
WIDE = {
    "smollm": dict(hidden_size=256),
    "qwen3moe": dict(hidden_size=256, num_experts=3),  # all used, so that no choice flips
    "gpt2": dict(n_embd=256),
}


def imatrix_for(model, dataset="texts/wiki.txt"):
    def fill(writer):
        writer.add_array("imatrix.datasets", [dataset, "another"])
        writer.add_uint32("imatrix.chunk_count", 7), writer.add_uint32("imatrix.chunk_size", 64)

    tensors = {}
    for name, tensor in fx.load(model).items():
        if name.startswith("blk.") and len(tensor.shape) > 1:
            sums = np.ones((*tensor.shape[:-2], tensor.shape[-1]), "f4")
            tensors |= {f"{name}.in_sum2": sums, f"{name}.counts": sums[..., :1]}
    return write_gguf(model.with_name("imatrix.gguf"), tensors, fill)


def formats(path):
    return {n: getattr(t, "format", None) or t.dtype.name for n, t in fx.load(path).items()}


def planned(model, mix, imatrix):
    """llama-quantize's types, from its dry run. It names a tensor that it keeps only once."""
    options = ["--imatrix", imatrix] if imatrix else []
    log = llama_cpp.log("llama-quantize", "--dry-run", *options, model, mix)
    lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+),.*?(?:\((\w+)\))?$", log, re.MULTILINE)
    types = {name: (new or old).lower() for name, old, new in lines}
    return {name: re.sub("^f", "float", type) for name, type in types.items()}


@pytest.fixture
def model(tmp_path):
    return Layout(layers=8).write(tmp_path / "model.gguf")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_types_are_llama_quantizes(layout, tmp_path, out):
    model = LAYOUTS[layout].write(tmp_path / "model.gguf")
    importance = imatrix_for(model)
    for mix in ("Q4_K_M", "Q2_K", "IQ3_S", "IQ2_XS") if layout == "80 layers" else MIXES:
        minds_importance = layout == "dense" and mix.startswith(("IQ4", "IQ3_XXS", "Q4_0", "Q5_0"))
        for imatrix in (importance, None)[: 1 + minds_importance]:
            theirs = planned(model, mix, imatrix)
            fx.convert(model, out, mix=mix, imatrix=imatrix)
            assert formats(out) == theirs, (mix, imatrix)
            number = gguf.LlamaFileType[f"MOSTLY_{mix}"]
            assert fx.load(out).metadata["general.file_type"] == number
            out.unlink()


@pytest.mark.parametrize("kind", WIDE)
def test_from_a_folder(kind, tmp_path, out):
    folder = tiny_models.make(kind, tmp_path / kind, **WIDE[kind])
    fx.convert(folder, dense := tmp_path / "dense.gguf")
    fx.convert(folder, out, mix="Q4_K_M")
    fx.convert(dense, again := tmp_path / "again.gguf", mix="Q4_K_M")
    assert fx.load(out).metadata == fx.load(again).metadata
    llama_cpp.run("llama-quantize", dense, theirs := tmp_path / "theirs.gguf", "Q4_K_M", 1)
    assert formats(out) == formats(again) == formats(theirs)
    assert out.read_bytes()[-out.stat().st_size // 2 :] in again.read_bytes()
    exact, a, b = (llama_cpp.logits(path, tiny_models.TEXTS[0])[1] for path in (dense, out, theirs))
    assert np.linalg.norm(a - exact) < 1.5 * np.linalg.norm(b - exact)


def test_q4_k_m(model, out):
    fx.convert(model, out, mix="q4_k", overrides={"blk.7.attn_v.*": "q8_0"})
    raised = [f"blk.{i}.{kind}.weight" for i in (0, 3, 6, 7) for kind in ("attn_v", "ffn_down")]
    assert {n: f for n, f in formats(out).items() if f not in ("q4_k", "float32")} == {
        **dict.fromkeys([*raised, "output.weight"], "q6_k"),
        "blk.7.attn_v.weight": "q8_0",
    }


def test_to_takes_the_mixes_that_are_not_types(model, out):
    def tensors(**options):
        return fx.convert(model, out, dry_run=True, **options).tensors

    assert tensors(to="q4_k_m") == tensors(mix="Q4_K_M") != tensors(to="Q4_K")
    assert tensors(to="Q2_K") != tensors(mix="Q2_K")
    main(["convert", str(model), str(out), "--mix", "IQ3_M"])
    assert fx.load(out).metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_IQ3_M


def test_rows_that_are_no_multiple_of_32(tmp_path, out):
    summary = fx.convert(Layout(1, hidden=40).write(tmp_path / "model.gguf"), out, mix="Q4_0")
    assert formats(out)["blk.0.ffn_down.weight"] == "float16"
    assert list(summary.fallbacks) == ["blk.0.ffn_down.weight"]


def test_importance_keys(model, out):
    def keys(path):
        fields = gguf.GGUFReader(path).fields.items()
        return {k: (f.contents(), f.types[0].name) for k, f in fields if "imatrix" in k}

    fx.convert(model, out, mix="Q4_0", imatrix=imatrix_for(model, "C:\\me\\" + "é" * 99))
    assert keys(out) == {
        "quantize.imatrix.file": ("imatrix.gguf", "STRING"),
        "quantize.imatrix.dataset": ("é" * 63, "STRING"),
        "quantize.imatrix.entries_count": (56, "UINT32"),
        "quantize.imatrix.chunks_count": (7, "UINT32"),
    }
    fx.convert(out, bare := out.with_stem("bare"), mix="Q2_K")
    assert keys(bare) == {}

    entry = struct.pack("<ii13sii", 1, 13, b"output.weight", 1, 256) + np.ones(256, "f4").tobytes()
    (legacy := out.with_name("old.dat")).write_bytes(entry + struct.pack("<ii5s", 9, 5, b"a/b.c"))
    fx.convert(model, old := out.with_stem("old"), to="q4_k", imatrix=legacy)
    assert [value for value, _ in keys(old).values()] == ["old.dat", "b.c", 1, 9]


@pytest.mark.filterwarnings("error")
def test_a_warning_where_llama_quantize_demands_importance(model, out):
    for mix in ("Q2_K_S", "IQ3_XS", "IQ1_S"):
        with pytest.warns(UserWarning, match=f"{mix} gives a poor model without"):
            fx.convert(model, out, mix=mix, dry_run=True)
    assert not fx.convert(model, out, mix="Q2_K", dry_run=True).notes
    assert not fx.convert(model, out, mix="IQ1_S", imatrix=imatrix_for(model), dry_run=True).notes


def test_no_resuming_with_another_mix(model, out):
    def stop(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fx.convert(model, out, mix="Q4_K_S", progress=stop)
    with pytest.raises(FileExistsError, match="Q4_K_S"):
        fx.convert(model, out, mix="Q4_K_M")


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("out.gguf", dict(mix="Q4_K_XL"), ValueError, "no mix 'Q4_K_XL', only Q8_0, Q6_K"),
        ("out.gguf", dict(mix=15), TypeError, "mix must be a name"),
        ("out.gguf", dict(mix="Q4_0", to="q8_0"), ValueError, "not both q8_0 and Q4_0"),
        ("out.safetensors", dict(to="Q4_K_M"), ValueError, "Q4_K_M can be written only to"),
        ("out.gguf", dict(mix="F16"), ValueError, "pass it as --to"),
    ],
)
def test_bad_requests(name, options, error, message, model):
    with pytest.raises(error, match=message):
        fx.convert(model, model.with_name(name), **options)


def test_importance_that_nothing_uses_is_not_recorded(model, out):
    fx.convert(model, out, mix="Q4_K_M")
    with pytest.warns(UserWarning, match="the importance is not used"):
        fx.convert(out, again := out.with_stem("again"), mix="Q4_K_M", imatrix=imatrix_for(model))
    assert fx.load(again).metadata == fx.load(out).metadata
