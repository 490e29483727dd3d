"""The files from which transformers makes the tokenizer that llama.cpp has."""

import json
from typing import Any

from floatx.checkpoint.files.config import json_file

from . import pieces, splitting
from .reading import OPTIONS
from .vocabulary import PHI3_KEEPS_SPACES, SPACE, Kind, Vocabulary

_ADDED = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)


def files(vocabulary: Vocabulary, context: int, place: object) -> dict[str, bytes]:
    count = len(vocabulary.tokens)
    named = set(vocabulary.ids.values())
    while count and vocabulary.kinds[count - 1] == Kind.UNUSED and count - 1 not in named:
        count -= 1
    ids = {token: i for i, token in enumerate(vocabulary.tokens[:count])}
    is_bpe = vocabulary.merges is not None
    parts = _byte_level(vocabulary, ids, place) if is_bpe else _sentencepiece(vocabulary, ids)
    tokenizer = {
        **{"version": "1.0", "truncation": None, "padding": None},
        "added_tokens": [_added(vocabulary, i) for i in ids.values() if _is_added(vocabulary, i)],
        "post_processor": _frame(vocabulary) or (splitting.byte_level(True) if is_bpe else None),
        **parts,
    }
    return {
        pieces.JSON: json.dumps(tokenizer, ensure_ascii=False).encode(),
        OPTIONS: json_file(_options(vocabulary, context)),
    }


def _is_added(vocabulary: Vocabulary, i: int) -> bool:
    return vocabulary.kinds[i] in _ADDED


def _added(vocabulary: Vocabulary, i: int) -> dict[str, Any]:
    token = vocabulary.tokens[i]
    return {
        **{"id": i, "content": token, "single_word": False, "lstrip": False},
        "rstrip": vocabulary.strips_spaces and token not in PHI3_KEEPS_SPACES,
        **{"normalized": False, "special": vocabulary.kinds[i] != Kind.USER_DEFINED},
    }


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int], place: object) -> dict[str, Any]:
    rules = splitting.rules_of(vocabulary.pre, place)
    model = {"type": "BPE", "ignore_merges": rules.takes_whole}
    return {
        "normalizer": {"type": "NFC"} if rules.composes or vocabulary.composes else None,
        "pre_tokenizer": splitting.pre_tokenizer(rules),
        "decoder": splitting.byte_level(True),
        "model": model | {"vocab": ids, "merges": vocabulary.merges},
    }


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> dict[str, Any]:
    """Any two tokens that spell a third merge, in the order of its score."""
    scores = vocabulary.scores or []
    normal = {token: i for token, i in ids.items() if vocabulary.kinds[i] == Kind.NORMAL}
    merges = sorted(
        (-scores[i], i, normal[token[:cut]], cut)
        for token, i in normal.items()
        for cut in range(1, len(token))
        if token[:cut] in normal and token[cut:] in normal
    )
    tokens, unknown = vocabulary.tokens, vocabulary.ids.get("unk")
    normalizers: list[dict[str, Any]] = [pieces.SPACES_MARKED]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        *({"type": "ByteFallback"}, {"type": "Fuse"}),
    ]
    if vocabulary.adds_space:
        normalizers.insert(0, pieces.SPACE_ADDED)
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            **{"type": "BPE", "byte_fallback": True, "fuse_unk": True},
            "unk_token": None if unknown is None else tokens[unknown],
            "vocab": ids,
            "merges": [(tokens[i][:cut], tokens[i][cut:]) for _, i, _, cut in merges],
        },
    }


def _frame(vocabulary: Vocabulary) -> dict[str, Any] | None:
    """The post-processor that adds BOS and EOS."""
    wanted = {"bos": vocabulary.adds_bos, "eos": vocabulary.adds_eos}
    ids = {role: i for role, i in vocabulary.ids.items() if wanted.get(role)}
    tokens = {role: vocabulary.tokens[i] for role, i in ids.items()}

    def framed(name: str, type_id: int) -> list[dict[str, Any]]:
        items = {
            role: {"SpecialToken": {"id": t, "type_id": type_id}} for role, t in tokens.items()
        }
        items["text"] = {"Sequence": {"id": name, "type_id": type_id}}
        return [items[role] for role in ("bos", "text", "eos") if role in items]

    special = {t: {"id": t, "ids": [ids[role]], "tokens": [t]} for role, t in tokens.items()}
    frames = {"single": framed("A", 0), "pair": framed("A", 0) + framed("B", 1)}
    return {"type": "TemplateProcessing", **frames, "special_tokens": special} if ids else None


def _options(vocabulary: Vocabulary, context: int) -> dict[str, Any]:
    """Under any other class, transformers 5 would use that class's own rules for splitting."""
    roles = {role: i for role, i in vocabulary.ids.items() if role not in ("eot", "eom")}
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{f"{role}_token": vocabulary.tokens[i] for role, i in roles.items()},
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": bool(vocabulary.cleans_spaces),
    }
    templates = [{"name": name, "template": one} for name, one in vocabulary.templates.items()]
    if list(vocabulary.templates) == ["default"]:
        return options | {"chat_template": vocabulary.templates["default"]}
    return options | ({"chat_template": templates} if templates else {})
