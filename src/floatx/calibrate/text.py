"""The start of a text file, as a model's tokens."""

import os
from typing import Any, TextIO

from floatx._base.errors import FormatError
from floatx.torch import load_tokenizer

_CHARACTERS_A_TOKEN, _LARGEST_FIRST_READ = 5, 1 << 20
_SPARE_TOKENS = 256
"""Read beyond those that are wanted, as the tokens next to a cut may not be the whole text's."""


def tokenizer_of(path: str | os.PathLike[str]) -> Any:
    """Where there are no files, transformers may make one up, of special tokens alone."""
    missing = f"{path} has no tokenizer that transformers can load"
    try:
        tokenizer = load_tokenizer(path)
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError(f"{missing}: {' '.join(str(error).split())}") from error
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise FormatError(f"{missing}; copy the original's files there")
    return tokenizer


def opening(tokenizer: Any) -> list[int]:
    """The token that the tokenizer starts a text with, if there is one."""
    first = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_token_id] else []


def read_tokens(path: str | os.PathLike[str], tokenizer: Any, most: int) -> list[int]:
    """Up to `most` tokens, reading little more of the file than they need.

    No special token is added, and text that spells one stays text. A byte-order mark is dropped,
    and every kind of line ending is a newline.
    """
    enough, text = most + _SPARE_TOKENS, ""
    first = min(enough * _CHARACTERS_A_TOKEN, _LARGEST_FIRST_READ)
    tokens: list[int] = []
    with open(path, encoding="utf-8-sig") as file:
        while len(tokens) < enough and (more := _read(file, len(text) or first)):
            text += more
            tokens = tokenize(text, tokenizer)
    return tokens[:most]


def tokenize(text: str, tokenizer: Any) -> list[int]:
    return tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=True, verbose=False
    )


def _read(file: TextIO, n_characters: int) -> str:
    try:
        text = file.read(n_characters)
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise FormatError(f"{file.name} is not UTF-8 text: it has a stray byte {byte:#x}") from None
    if "\0" in text:  # as UTF-16 has, which may otherwise pass
        raise FormatError(f"{file.name} is not UTF-8 text: it has a null byte")
    return text
