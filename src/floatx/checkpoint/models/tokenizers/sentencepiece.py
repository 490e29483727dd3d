"""SentencePiece's `tokenizer.model`, a protocol buffer."""

import struct
from collections.abc import Iterator
from pathlib import Path

from floatx._base.errors import FormatError

from .vocabulary import Kind, Vocabulary

_PIECE, _TRAINER, _NORMALISER = 1, 2, 3
_BPE = b"\x02"
_FIXED_BYTES = {1: 8, 5: 4}


def read(path: Path) -> Vocabulary:
    vocabulary, scores = Vocabulary([], []), []
    specs: dict[int, dict[int, bytes]] = {_TRAINER: {}, _NORMALISER: {}}
    try:
        for number, message in _fields(path.read_bytes()):
            if number == _PIECE:
                piece = dict(_fields(message))
                vocabulary.tokens.append(piece[1].decode())
                scores.append(struct.unpack("<f", piece.get(2, bytes(4)))[0])
                # transformers matches a piece whole only if it is an added token too.
                kind = Kind(piece.get(3, b"\x01")[0])
                vocabulary.kinds.append(Kind.NORMAL if kind == Kind.USER_DEFINED else kind)
            elif number in specs:
                specs[number] |= dict(_fields(message))
    except (LookupError, ValueError, struct.error):
        scores = []
    if not scores:
        raise FormatError(f"{path} is not a SentencePiece model, or is damaged")
    if specs[_TRAINER].get(3) != _BPE:
        raise FormatError(f"{path} is Unigram, not BPE, and llama.cpp would merge it as BPE")
    if specs[_NORMALISER].get(2):
        name = specs[_NORMALISER].get(1, b"").decode(errors="replace")
        raise FormatError(f"{path} normalises text by the rule {name!r}, and llama.cpp would not")
    vocabulary.scores, vocabulary.adds_space = scores, specs[_NORMALISER].get(3) != b"\x00"
    return vocabulary


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and bytes. Those of an integer are its varint."""
    end = 0
    while end < len(message):
        tag, start = _varint(message, end)
        if tag & 7 == 0:
            end = _varint(message, start)[1]
        elif tag & 7 == 2:
            length, start = _varint(message, start)
            end = start + length
        else:
            end = start + _FIXED_BYTES[tag & 7]
        if end > len(message):
            raise IndexError
        yield tag >> 3, message[start:end]


def _varint(message: bytes, position: int) -> tuple[int, int]:
    """With the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (message[position] & 0x7F) << shift
        position += 1
        if message[position - 1] < 0x80:
            return value, position
    raise ValueError
