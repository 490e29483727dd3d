"""Tiny random models of every family, with tokenizers that are trained on the spot.

Norms and biases are random too, and settings differ from llama.cpp's defaults where they can, so
that a forgotten transform or key changes the logits. Configs are spelled as published ones are.
"""

import functools
import io
import json
import random
from typing import NamedTuple

import pytest

N_ROWS = 640
"""Of the embeddings, which is more than there are tokens."""
TEXTS = (
    "The quick brown fox isn't 12345 years old, and won't be: 3.14!",
    "  two spaces,\ttab\n\nnewlines   and trailing ",
    "naïve café ЖУК 中文 🦙 HelloWorld I'LL a/b\r\n/c",
)
TEMPLATE = "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}{{ eos_token }}{% endfor %}"

_BASE = dict(
    hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=512, rms_norm_eps=1e-5, rope_theta=500.0,
    tie_word_embeddings=False,
)  # fmt: skip
_LLAMA3 = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=64,
)  # fmt: skip
_LINEAR = dict(rope_type="linear", factor=4.0)
_YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128)
_LONGROPE = dict(
    type="longrope",
    short_factor=[1 + i / 2 for i in range(6)],
    long_factor=[2.0 + i for i in range(6)],
)
_GEMMA3 = dict(
    _BASE, model_type="gemma3_text", head_dim=32, query_pre_attn_scalar=32, sliding_window=8,
    rope_local_base_freq=50.0, rope_scaling=_LINEAR, tie_word_embeddings=True,
)  # fmt: skip


class Kind(NamedTuple):
    model_class: str
    tokenizer: str
    """A style of SentencePiece, or llama.cpp's name for a byte-level one."""
    config: dict


KINDS = {
    "smollm": Kind("LlamaForCausalLM", "smollm", dict(
        _BASE, model_type="llama", tie_word_embeddings=True, attention_bias=True, mlp_bias=True)),
    "llama2": Kind("LlamaForCausalLM", "llama", dict(
        _BASE, model_type="llama", rope_scaling=_LINEAR)),
    "llama3": Kind("LlamaForCausalLM", "llama-bpe", dict(
        _BASE, model_type="llama", rope_scaling=_LLAMA3)),
    "mistral": Kind("MistralForCausalLM", "tekken", dict(
        _BASE, model_type="mistral", head_dim=32, sliding_window=None)),
    "mixtral": Kind("MixtralForCausalLM", "llama", dict(
        _BASE, model_type="mixtral", num_local_experts=4, num_experts_per_tok=2,
        sliding_window=None)),
    "qwen2": Kind("Qwen2ForCausalLM", "qwen2", dict(_BASE, model_type="qwen2", rope_scaling=_YARN)),
    "qwen3": Kind("Qwen3ForCausalLM", "qwen2", dict(
        _BASE, model_type="qwen3", head_dim=32, tie_word_embeddings=True)),
    "qwen3moe": Kind("Qwen3MoeForCausalLM", "qwen2", dict(
        _BASE, model_type="qwen3_moe", head_dim=32, moe_intermediate_size=32, num_experts=12,
        num_experts_per_tok=3, norm_topk_prob=True)),
    "gemma3": Kind("Gemma3ForCausalLM", "gemma", dict(
        _GEMMA3, num_hidden_layers=6, final_logit_softcapping=2.0)),
    "gemma3-global": Kind("Gemma3ForCausalLM", "gemma", dict(_GEMMA3, sliding_window_pattern=1)),
    "gemma3-pairs": Kind("Gemma3ForCausalLM", "gemma", dict(_GEMMA3, sliding_window_pattern=2)),
    "phi3": Kind("Phi3ForCausalLM", "phi", dict(
        _BASE, model_type="phi3", partial_rotary_factor=0.75, rope_scaling=_LONGROPE,
        original_max_position_embeddings=256, max_position_embeddings=1024)),
    "gpt2": Kind("GPT2LMHeadModel", "gpt-2", dict(
        model_type="gpt2", n_embd=64, n_layer=2, n_head=4, n_positions=512, n_ctx=512, n_inner=96,
        layer_norm_epsilon=1e-5)),
    "gptneox": Kind("GPTNeoXForCausalLM", "olmo", dict(
        model_type="gpt_neox", hidden_size=64, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=4, max_position_embeddings=512, rotary_pct=0.5, rotary_emb_base=50,
        layer_norm_eps=1e-5, use_parallel_residual=False, tie_word_embeddings=False)),
}  # fmt: skip

# As the models' own tokenizer.json files have them.
PATTERNS = {
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "llama-bpe": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "gpt-4o": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
PATTERNS["dbrx"] = PATTERNS["llama-bpe"]
BYTE_LEVEL = ("gpt-2", "olmo", "smollm", *PATTERNS)

# The ids of unk, bos, eos and pad; their texts; added tokens; whether a text gains a space.
SENTENCEPIECE = {
    "llama": ((0, 1, 2, -1), ("<unk>", "<s>", "</s>", "<pad>"), (), True),
    "gemma": ((3, 2, 1, 0), ("<unk>", "<bos>", "<eos>", "<pad>"), ("<end_of_turn>",), False),
    "phi": ((0, 1, 2, -1), ("<unk>", "<s>", "</s>", "<pad>"), ("<|endoftext|>", "<|end|>"), True),
}


def make(kind, folder, dtype="bfloat16", **changes):
    """Saves a model in `folder`, which it returns. `changes` go into the config."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model_class, tokenizer, config = KINDS[kind]
    folder.mkdir(parents=True)
    config = dict(config, architectures=[model_class], torch_dtype=dtype, vocab_size=N_ROWS)
    config |= write_tokenizer(tokenizer, folder) | changes
    dump(folder / "config.json", config)

    model = getattr(transformers, model_class)(transformers.AutoConfig.from_pretrained(folder))
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, p in sorted(model.named_parameters()):
            noise = torch.randn(p.shape, generator=rng)
            is_scale = not (name.endswith("bias") or tokenizer == "gemma")
            p.copy_(noise / p.shape[-1] ** 0.5 if p.ndim > 1 else noise / 4 + is_scale)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    dump(folder / "config.json", config)  # which saving has respelled
    return folder


def write_tokenizer(style, folder):
    """Returns its part of the config."""
    files, config = (_sentencepiece if style in SENTENCEPIECE else _byte_level)(style)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return config


def dump(path, value):
    path.write_text(json.dumps(value), "utf-8")


def prose():
    """A few thousand tokens on one line, which repeat no passage."""
    return " ".join(" ".join(_corpus()[-200:]).split())


def spoil(path, value):
    """Puts `value` in a norm of the first layer of a GGUF file, which it returns."""
    tensors = pytest.importorskip("gguf").GGUFReader(path, "r+").tensors
    next(t for t in tensors if t.name == "blk.0.ffn_norm.weight").data[0] = value
    return path


def _corpus():
    """Merges that run across the places where the rules differ show a wrong rule."""
    rng, words = random.Random(0), " ".join(TEXTS).split(" ")
    noise = ["".join(rng.choices("etaoinshr", k=rng.randint(2, 6))) for _ in range(200)]
    return [*TEXTS * 20, *(" ".join(rng.choices(words + noise, k=12)) for _ in range(200))]


@functools.cache
def _byte_level(style):
    tokenizers = pytest.importorskip("tokenizers")
    splitters = tokenizers.pre_tokenizers
    whole = style in ("llama-bpe", "tekken")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=whole))
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=splitters.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    steps = [splitters.Digits(individual_digits=True)] if style == "smollm" else []
    if style in PATTERNS:
        steps = [splitters.Split(tokenizers.Regex(PATTERNS[style]), "isolated")]
    last = splitters.ByteLevel(add_prefix_space=False, use_regex=style not in PATTERNS)
    tokenizer.pre_tokenizer = splitters.Sequence([*steps, last]) if steps else last
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if style in ("qwen2", "olmo"):
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.add_special_tokens(["<|begin|>", "<|endoftext|>"])
    tokenizer.add_tokens(["<think>", "<|unmarked|>"])
    bos, eos = map(tokenizer.token_to_id, ("<|begin|>", "<|endoftext|>"))
    tokenizer.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)
    if whole:
        frame = tokenizers.processors.TemplateProcessing(
            single="<|begin|> $A", special_tokens=[("<|begin|>", bos)]
        )
        tokenizer.post_processor = tokenizers.processors.Sequence([tokenizer.post_processor, frame])
    options = dict(bos_token="<|begin|>", eos_token="<|endoftext|>")
    return _files(tokenizer, options), dict(bos_token_id=bos, eos_token_id=eos, pad_token_id=None)


@functools.cache
def _sentencepiece(style):
    sentencepiece = pytest.importorskip("sentencepiece")
    tokenizers = pytest.importorskip("tokenizers")
    ids, texts, extra, adds_space = SENTENCEPIECE[style]
    roles, proto = ("unk", "bos", "eos", "pad"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()), model_writer=proto, model_type="bpe", vocab_size=600,
        byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space, split_digits=True, num_threads=1, minloglevel=2,
        **{f"{role}_id": i for role, i in zip(roles, ids, strict=True)},
        **{f"{role}_piece": text for role, text in zip(roles, texts, strict=True)},
    )  # fmt: skip
    trained = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    pieces = {trained.id_to_piece(i): i for i in range(len(trained))}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces  # which are in order of their scores
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(pieces, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = tokenizers.normalizers.Sequence(steps[not adds_space :])
    named = {role: text for role, i, text in zip(roles, ids, texts, strict=True) if i >= 0}
    added = [*named.values(), *extra]
    strips = ("</s>", "<|end|>") if style == "phi" else ()
    tokenizer.add_special_tokens([tokenizers.AddedToken(t, rstrip=t in strips) for t in added])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{texts[1]} $A", special_tokens=[(texts[1], ids[1])]
    )
    options = {f"{role}_token": text for role, text in named.items()}
    options["added_tokens_decoder"] = {
        tokenizer.token_to_id(text): dict(content=text, special=True) for text in added
    }
    config = dict(bos_token_id=ids[1], eos_token_id=ids[2], pad_token_id=None)
    return _files(tokenizer, options) | {"tokenizer.model": proto.getvalue()}, config


def _files(tokenizer, options):
    options = dict(options, tokenizer_class="PreTrainedTokenizerFast", chat_template=TEMPLATE)
    texts = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(options)}
    return {name: text.encode() for name, text in texts.items()}
