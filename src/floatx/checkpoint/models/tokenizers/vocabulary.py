"""A tokenizer as llama.cpp has it, and its metadata."""

import re
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from floatx._base.errors import FormatError
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.gguf import Metadata, Value
from floatx.checkpoint.files.stored import brief
from floatx.checkpoint.models.values import text

SPACE = "▁"
ROLES = {
    **{"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"},
    **{"sep": "seperator", "mask": "mask", "eot": "eot", "eom": "eom"},
}
"""From transformers' name for a special token to GGUF's, as it is spelled."""
ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>"),
)
"""llama.cpp stops at these, whatever the metadata says."""

# A model of such a name has its special tokens swallow the spaces after them, except for these.
PHI3, PHI3_KEEPS_SPACES = re.compile("(phi)-?(3)", re.I), ("<unk>", "<s>", "<|endoftext|>")
_KEY, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_ADD_BOS = ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "tekken")


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    """Byte-level BPE, which has `merges`, or SentencePiece, which has `scores`."""

    tokens: list[str]
    kinds: list[int]
    merges: list[str] | None = None
    scores: list[float] | None = None
    pre: str = "default"
    """llama.cpp's name for the rules that split a text."""
    composes: bool = False
    """Whether a text is first normalised to NFC."""
    cleans_spaces: bool | None = None
    """Whether decoding removes spaces before punctuation, if the tokenizer says."""
    adds_space: bool = False
    adds_bos: bool = False
    adds_eos: bool = False
    strips_spaces: bool = False
    """Whether special tokens swallow the spaces after them, as Phi-3's do."""
    ids: dict[str, int] = field(default_factory=dict)
    """By role."""
    templates: dict[str, str] = field(default_factory=dict)
    """For chat, by name. The usual one is "default"."""

    def endings(self) -> list[int]:
        """The tokens at which generation stops."""
        stated = [self.ids[role] for role in ("eos", "eot", "eom") if role in self.ids]
        special = (i for i, kind in enumerate(self.kinds) if kind != Kind.NORMAL)
        return list(dict.fromkeys(stated + [i for i in special if self.tokens[i] in ENDINGS]))

    def require_merges_of_tokens(self, place: object) -> None:
        known = set(self.tokens) if self.merges else set()
        for merge in self.merges or ():
            left, _, right = merge.partition(" ")
            if not (left in known and right in known and left + right in known):
                raise FormatError(f"{place}: the merge {brief(merge)} is not of its tokens")

    def require_sound(self, place: object) -> None:
        if len(set(self.tokens)) < len(self.tokens):
            token = Counter(self.tokens).most_common(1)[0][0]
            ids = [i for i, other in enumerate(self.tokens) if other == token]
            raise FormatError(f"{place}: the token {brief(token)} has each of the ids {brief(ids)}")
        for texts in (self.tokens, self.merges or [], self.templates.values()):
            try:
                "".join(texts).encode()
            except UnicodeEncodeError as error:
                found = brief(error.object[max(error.start - 8, 0) : error.end + 8])
                raise FormatError(f"{place}: the tokenizer's text {found} is not UTF-8") from None


def safe_name(name: str, vocabulary: Vocabulary) -> str:
    """llama.cpp takes Phi-3's way with spaces from the model's name."""
    if vocabulary.strips_spaces:
        return name if PHI3.search(name) else f"{name} (Phi-3)"
    return PHI3.sub(r"\1 \2", name)


def to_fields(vocabulary: Vocabulary) -> dict[str, Value]:
    v, is_bpe = vocabulary, vocabulary.merges is not None
    keys = {
        "model": Value("string", "gpt2" if is_bpe else "llama"),
        "pre": Value("string", v.pre),
        "tokens": Value("string", v.tokens),
        "token_type": Value("i32", v.kinds),
        **({"merges": Value("string", v.merges)} if is_bpe else {"scores": Value("f32", v.scores)}),
        **{f"{ROLES[role]}_token_id": Value("u32", i) for role, i in v.ids.items()},
        "add_bos_token": Value("bool", v.adds_bos),
        "add_eos_token": Value("bool", v.adds_eos),
        **({} if is_bpe or v.adds_space else {"add_space_prefix": Value("bool", False)}),
        **({"normalizer.nfc": Value("bool", True)} if v.composes else {}),
        **({} if v.cleans_spaces is None else {"clean_spaces": Value("bool", v.cleans_spaces)}),
    }
    fields = {_KEY + key: value for key, value in keys.items()}
    named = {re.sub("[^a-zA-Z0-9]", "_", name): one for name, one in v.templates.items()}
    if "default" in named:
        fields[_TEMPLATE] = Value("string", named.pop("default"))
    if named:
        fields |= {f"{_TEMPLATE}.{name}": Value("string", one) for name, one in named.items()}
        fields[f"{_TEMPLATE}s"] = Value("string", list(named))
    return fields


def from_fields(fields: Metadata, place: object, pre: str | None) -> Vocabulary | None:
    """None if the file has no tokenizer. `pre` takes the place of the file's."""
    wanted = (_KEY, _TEMPLATE, "general.name")
    keys = Settings({key: f.value() for key, f in fields.items() if key.startswith(wanted)}, place)
    if keys.word(f"{_KEY}model") in ("", "none", "no_vocab"):
        return None
    keys.allow(f"{_KEY}model", "gpt2", "llama")
    tokens = _array(keys, "tokens", str)
    v = Vocabulary(tokens, _array(keys, "token_type", int, [1] * len(tokens)))
    v.pre = pre or text(keys, f"{_KEY}pre") or v.pre
    is_bpe = keys.word(f"{_KEY}model") == "gpt2"
    if is_bpe:
        v.merges = _array(keys, "merges", str)
    else:
        v.scores = _array(keys, "scores", float, [0.0] * len(tokens))
        v.ids = {"bos": 1, "eos": 2, "unk": 0} if len(tokens) > 2 else {}
        v.adds_space = keys.flag(f"{_KEY}add_space_prefix", True)
    for role, name in ROLES.items():
        if (i := keys.integer(f"{_KEY}{name}_token_id")) is not None and 0 <= i < len(tokens):
            v.ids[role] = i
    v.adds_bos = keys.flag(f"{_KEY}add_bos_token", not is_bpe or v.pre in _ADD_BOS)
    v.adds_eos = keys.flag(f"{_KEY}add_eos_token")
    v.composes = keys.flag(f"{_KEY}normalizer.nfc")
    v.cleans_spaces = keys.flag(f"{_KEY}clean_spaces")
    v.strips_spaces = bool(PHI3.search(text(keys, "general.name")))
    for key in keys.values:
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            v.templates[key[len(_TEMPLATE) + 1 :] or "default"] = text(keys, key)
    v.require_sound(place)
    v.require_merges_of_tokens(place)
    return v


def _array(keys: Settings, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
    """One that has a default must be as long as that."""
    values = keys.values.get(_KEY + name, default)
    if not (isinstance(values, list) and all(isinstance(value, kind) for value in values[:1])):
        raise keys.error(_KEY + name, f"where an array of {kind.__name__} is expected")
    if default is not None and len(values) != len(default):
        raise keys.error(_KEY + name, f"with {len(values)} items for {len(default)} tokens")
    return values
