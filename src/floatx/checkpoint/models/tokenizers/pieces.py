"""The tokens that a tokenizer learned, from whichever of its files a folder has."""

import re
from pathlib import Path
from typing import Any

from floatx._base.errors import FormatError
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import brief, read_json
from floatx.checkpoint.models.values import objects, text

from . import sentencepiece, splitting
from .vocabulary import SPACE, Kind, Vocabulary

JSON, MODEL, _VOCAB, _MERGES = FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
)
_PADDING_SCORE = -10_000.0

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_RULES_OF_CLASSES = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}
SPACES_MARKED = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
SPACE_ADDED = {"type": "Prepend", "prepend": SPACE}


def read(
    folder: Path, tokenizer: Settings, class_name: str, n_rows: int, pre: str | None
) -> Vocabulary:
    """`tokenizer` is tokenizer.json, which may be empty. Ids that no token has are padding."""
    model = tokenizer.section("model")
    kinds = [step.word("type") for step in splitting.steps(tokenizer, "pre_tokenizer")]
    if "bytelevel" in kinds:
        vocabulary = _listed(model, n_rows)
        vocabulary.merges, vocabulary.pre = _merges(model), pre or splitting.name_of(tokenizer)
        normalisers = splitting.steps(tokenizer, "normalizer")
        vocabulary.composes = any(step.word("type") == "nfc" for step in normalisers)
        return vocabulary
    if not tokenizer and not (folder / MODEL).exists():
        return _of_two_files(folder, class_name, n_rows, pre)
    if pre:
        raise ValueError(f"a pre-tokenizer is for byte-level BPE, and {folder} has SentencePiece")

    if (folder / MODEL).exists():
        vocabulary = sentencepiece.read(folder / MODEL)
        if not _is_extended(tokenizer, len(vocabulary.tokens)):
            vocabulary.adds_space = _adds_space(tokenizer) if tokenizer else vocabulary.adds_space
            return _padded(vocabulary, n_rows)
    return _as_sentencepiece(tokenizer, n_rows)


def _is_extended(tokenizer: Settings, n_pieces: int) -> bool:
    """Someone who teaches a vocabulary more tokens may leave the old model beside the new JSON."""
    ids = tokenizer.section("model").values.get("vocab")
    added = {token.integer("id") for token in objects(tokenizer, "added_tokens")}
    ids = ids.values() if isinstance(ids, dict) else ()
    return any(type(i) is int and i >= n_pieces and i not in added for i in ids)


def _padding(i: int) -> str:
    return f"[PAD{i}]"


def _padded(vocabulary: Vocabulary, n_rows: int) -> Vocabulary:
    extra = range(len(vocabulary.tokens), n_rows)
    vocabulary.tokens += map(_padding, extra)
    vocabulary.kinds += [Kind.UNUSED] * len(extra)
    if vocabulary.scores is not None:
        vocabulary.scores += [_PADDING_SCORE] * len(extra)
    return vocabulary


def _listed(model: Settings, n_rows: int) -> Vocabulary:
    if model.word("type") not in ("", "bpe"):
        raise model.error("type", "but for these families llama.cpp has only BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.values.get(key):
            raise model.error(key, "which llama.cpp would ignore")
    ids = model.values.get("vocab")
    if not (ids and isinstance(ids, dict) and all(type(i) is int for i in ids.values())):
        raise model.error("vocab", "where a map of tokens to ids is expected")
    by_id = {i: token for token, i in ids.items()}
    if len(by_id) < len(ids) or not 0 <= min(by_id) <= max(by_id) < n_rows + len(ids):
        raise FormatError(f"{model.place}: the vocabulary has ids twice, or far out of range")
    every = range(max(n_rows, max(by_id) + 1))
    tokens = [by_id[i] if i in by_id else _padding(i) for i in every]
    return Vocabulary(tokens, [Kind.NORMAL if i in by_id else Kind.UNUSED for i in every])


def _pairs(model: Settings) -> list[Any]:
    """Older files join each with a space."""
    merges = model.values.get("merges")
    if not isinstance(merges, list):
        raise model.error("merges", "where a list is expected")
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    for pair in pairs:
        if not (type(pair) is list and len(pair) == 2 and type(pair[0]) is type(pair[1]) is str):
            raise FormatError(f"{model.place}: the merge {brief(pair)} is not of two tokens")
    return pairs


def _merges(model: Settings) -> list[str]:
    return list(map(" ".join, _pairs(model)))


def _of_two_files(folder: Path, class_name: str, n_rows: int, pre: str | None) -> Vocabulary:
    """These state no rules for splitting, which go with the tokenizer's class."""
    if not ((folder / _VOCAB).exists() and (folder / _MERGES).exists()):
        raise FormatError(
            f"{folder} has no tokenizer: no {JSON}, no {MODEL}, and not {_VOCAB} with {_MERGES}"
        )
    pre = pre or _RULES_OF_CLASSES.get(class_name.removesuffix("Fast"))
    if pre is None:
        raise FormatError(
            f"{folder} has no {JSON}, and floatx does not know how the tokenizer_class "
            f"{brief(class_name)} splits text; pass llama.cpp's name for that as --pre-tokenizer"
        )
    vocabulary = _listed(Settings({"vocab": read_json(folder / _VOCAB)}, folder / _VOCAB), n_rows)
    lines = (folder / _MERGES).read_text("utf-8-sig", "surrogateescape").split("\n")
    merges = [line for line in lines[lines[0].startswith("#version") :] if line]
    vocabulary.merges, vocabulary.pre = _merges(Settings({"merges": merges}, folder / _MERGES)), pre
    return vocabulary


def _as_sentencepiece(tokenizer: Settings, n_rows: int) -> Vocabulary:
    """llama.cpp merges the pair of the highest score, so a token's is minus its merge's rank."""
    model = tokenizer.section("model")
    vocabulary = _listed(model, n_rows)
    if not model.flag("byte_fallback"):
        raise FormatError(
            f"{tokenizer.place} is BPE with neither a ByteLevel pre_tokenizer nor byte_fallback, "
            "which llama.cpp cannot follow"
        )
    for key in ("normalizer", "pre_tokenizer"):
        for step in splitting.steps(tokenizer, key):
            # Gemma splits at spaces, of which the normaliser has left none.
            is_idle = step.word("type") == "split" and step.values.get("pattern") == {"String": " "}
            is_usual = step.values in (SPACES_MARKED, SPACE_ADDED)
            if not (is_idle or is_usual or step.word("type") == "metaspace"):
                raise FormatError(
                    f"{tokenizer.place}: the {key} has {brief(text(step, 'type'))}, which "
                    "llama.cpp would not apply"
                )
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(pairs := _pairs(model)):
        ranks.setdefault(left + right, rank)
    vocabulary.scores = [-float(ranks.get(token, len(pairs))) for token in vocabulary.tokens]
    for i, token in enumerate(vocabulary.tokens):
        if _BYTE.fullmatch(token):
            vocabulary.kinds[i] = Kind.BYTE
        elif token == model.values.get("unk_token"):
            vocabulary.kinds[i] = Kind.UNKNOWN
        elif vocabulary.kinds[i] == Kind.UNUSED:
            vocabulary.scores[i] = _PADDING_SCORE
    vocabulary.adds_space = _adds_space(tokenizer)
    return vocabulary


def _adds_space(tokenizer: Settings) -> bool:
    if any(step.word("type") == "prepend" for step in splitting.steps(tokenizer, "normalizer")):
        return True
    return any(
        step.word("prepend_scheme") != "never" and step.flag("add_prefix_space", True)
        for step in splitting.steps(tokenizer, "pre_tokenizer")
        if step.word("type") == "metaspace"
    )
