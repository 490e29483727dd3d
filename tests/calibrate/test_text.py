import pytest

import floatx as fx
import tiny_models
from floatx.calibrate.text import read_tokens

TEXT = "The quick brown fox,\nnaïve 中文 🦙 and 12345\n\n" * 400


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """One that adds BOS."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("tokenizer")
    tiny_models.write_tokenizer("llama-bpe", folder)
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture
def read(tokenizer, tmp_path):
    def tokens(data, most):
        (tmp_path / "sample.txt").write_bytes(data)
        return read_tokens(tmp_path / "sample.txt", tokenizer, most)

    return tokens


@pytest.mark.parametrize("most", [0, 1, 100, 2000, 10**12])
def test_the_tokens_start_those_of_the_whole_text(read, tokenizer, most):
    assert read(TEXT.encode(), most) == tokenizer.encode(TEXT)[1:][:most]


def test_special_tokens_stay_text(read, tokenizer):
    text = "<|begin|>a<|endoftext|>"
    tokens = read(text.encode(), 100)
    assert tokenizer.decode(tokens) == text and not {*tokens} & {*tokenizer.all_special_ids}
    assert tokenizer.encode("<|endoftext|>")[1:] == [tokenizer.eos_token_id]


def test_a_file_from_windows_is_like_any_other(read):
    assert read(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), 999) == read(TEXT.encode(), 999)


def test_the_rest_of_a_file_is_not_read(read):
    assert read(TEXT.encode() * 2 + b"\xff", 100) == read(TEXT.encode(), 100)


@pytest.mark.parametrize(
    "data", ["café au lait".encode("latin-1"), "a".encode("utf-16"), "a".encode("utf-16-le")]
)
def test_other_encodings_are_refused(read, data):
    with pytest.raises(fx.FormatError, match="sample.txt is not UTF-8"):
        read(data, 10)
