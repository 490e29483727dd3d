"""The rules by which byte-level BPE splits a text, which llama.cpp has built in under names.

A name is chosen from the rules that tokenizer.json states, so a new vocabulary needs no new entry.
"""

from typing import Any, NamedTuple

from floatx._base.errors import FormatError
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import brief
from floatx.checkpoint.models.values import objects, text

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


class Rules(NamedTuple):
    pattern: str = ""
    """GPT-2's, if empty."""
    lone_digits: bool = False
    takes_whole: bool = False
    """Whether a piece that is in the vocabulary skips the merges."""
    composes: bool = False
    """Whether transformers applies NFC first, for the models that this name is known for."""


def _pattern(*alternatives: str) -> str:
    return "|".join((*alternatives, _SPACES))


RULES = {
    "gpt-2": Rules(),
    "olmo": Rules(composes=True),
    "smollm": Rules(lone_digits=True),
    "qwen2": Rules(_pattern(_WORDS, _DIGIT, _SIGNS), composes=True),
    "llama-bpe": Rules(_pattern(_WORDS, _DIGITS, _SIGNS), takes_whole=True),
    "dbrx": Rules(_pattern(_WORDS, _DIGITS, _SIGNS)),
    "tekken": Rules(_pattern(*_CASED, _DIGIT, _SIGNS_AND_SLASHES), takes_whole=True),
    "gpt-4o": Rules(_pattern(*(f"{w}{_SUFFIX}?" for w in _CASED), _DIGITS, _SIGNS_AND_SLASHES)),
}
_ALIASES = {
    **dict.fromkeys(("llama3", "llama-v3", "pixtral", "falcon3"), "llama-bpe"),
    **{"deepseek-r1-qwen": "qwen2", "smaug-bpe": "dbrx", "mpt": "olmo"},
    **dict.fromkeys(("starcoder", "refact"), "smollm"),
}
_ADVICE = "If llama.cpp has a name for this tokenizer, pass it as --pre-tokenizer"


def steps(tokenizer: Settings, key: str) -> list[Settings]:
    """Of the normaliser, the pre-tokenizer or the post-processor, out of their sequences."""
    inner = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers"}.get(key, "processors")
    found, waiting = [], [tokenizer.section(key)]
    while waiting:
        if (step := waiting.pop()).word("type") == "sequence":
            waiting += reversed(objects(step, inner))
        elif step:
            found.append(step)
    return found


def name_of(tokenizer: Settings) -> str:
    normalisers = [text(step, "type") for step in steps(tokenizer, "normalizer")]
    if unknown := [name for name in normalisers if name != "NFC"]:
        raise FormatError(
            f"{tokenizer.place}: the normalizer has {brief(unknown[0])}, which llama.cpp would not "
            f"apply. {_ADVICE}"
        )
    takes_whole = tokenizer.section("model").flag("ignore_merges")
    if rules := _rules(steps(tokenizer, "pre_tokenizer")):
        for composes in (bool(normalisers), not normalisers):
            for name, known in RULES.items():
                if known == rules._replace(takes_whole=takes_whole, composes=composes):
                    return name
    stated = [step.values for step in steps(tokenizer, "pre_tokenizer")]
    raise FormatError(
        f"{tokenizer.place}: the pre_tokenizer is none of {', '.join(RULES)}, so llama.cpp would "
        f"split text otherwise. It is {str(stated)[:1000]}"
        f"{', with ignore_merges' if takes_whole else ''}. {_ADVICE}"
    )


def rules_of(name: str, place: object) -> Rules:
    if _ALIASES.get(name, name) not in RULES:
        raise FormatError(
            f"{place}: tokenizer.ggml.pre is {brief(name)}, whose rules floatx does not know. If "
            f"one of {', '.join(RULES)} splits text alike, pass it as --pre-tokenizer"
        )
    return RULES[_ALIASES.get(name, name)]


def byte_level(use_regex: bool) -> dict[str, Any]:
    flags = {"add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}
    return {"type": "ByteLevel", **flags}


def pre_tokenizer(rules: Rules) -> dict[str, Any]:
    """As tokenizer.json has it."""
    before: list[dict[str, Any]] = []
    if rules.lone_digits:
        before.append({"type": "Digits", "individual_digits": True})
    if rules.pattern:
        split = {"pattern": {"Regex": rules.pattern}, "behavior": "Isolated", "invert": False}
        before.append({"type": "Split", **split})
    return {"type": "Sequence", "pretokenizers": [*before, byte_level(not rules.pattern)]}


def _rules(found: list[Settings]) -> Rules | None:
    kinds = [step.word("type") for step in found]
    if kinds[-1:] != ["bytelevel"] or found[-1].flag("add_prefix_space"):
        return None
    first = found[0]
    if found[-1].flag("use_regex", True):
        lone_digits = kinds[:-1] == ["digits"] and first.flag("individual_digits")
        return Rules(lone_digits=lone_digits) if lone_digits or len(found) == 1 else None
    way = (first.word("behavior"), first.flag("invert"))
    if kinds[:-1] == ["split"] and way in (("isolated", False), ("removed", True)):
        pattern = text(first.section("pattern"), "Regex")
        return Rules(pattern) if pattern else None
    return None
