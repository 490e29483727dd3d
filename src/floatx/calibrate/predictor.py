"""A checkpoint as something that predicts the next token."""

import inspect
import os
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from floatx._base.errors import FormatError
from floatx.checkpoint.contents import read_contents
from floatx.torch import load_model, load_tokenizer

from .quiet import no_progress_bars

_POSITIONS_AT_ONCE = 256


class Predictor:
    """It computes in float32, as bfloat16's own rounding would hide that of a good file."""

    def __init__(self, path: str | os.PathLike[str], activations: str | None) -> None:
        """By default a GGUF file has its activations rounded, as it would in llama.cpp."""
        contents = read_contents(path, as_model=True)
        self.name = os.fspath(path)
        self.n_bytes = sum(file.size for file in contents.files)
        self.activations = activations or ("int8" if contents.is_gguf else "float32")
        self._model = _language_model(self.name, self.activations)
        self.tokenizer = _tokenizer(self.name)
        config = self._model.config.get_text_config()
        self.n_tokens: int = config.vocab_size
        self.longest_context: int | None = getattr(config, "max_position_embeddings", None)

    @property
    def bos(self) -> list[int]:
        """The token that the tokenizer starts a text with, if there is one."""
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def predict(self, tokens: Tensor, positions: Tensor) -> Generator[Tensor, None, None]:
        """Log-probabilities of what follows `positions`, for a few of them at a time.

        The model is called for each few, since it may scale or cap its logits. But its body runs
        only once, and from then on repeats its answer.
        """
        body, inputs = _body(self._model), {"input_ids": tokens[None], "use_cache": False}

        def repeat(_module: Any, _inputs: Any, answer: Any) -> None:
            body.forward = lambda *_, **__: answer

        hook = body.register_forward_hook(repeat)
        try:
            for few in positions.split(_POSITIONS_AT_ONCE):
                yield self._model(**inputs, logits_to_keep=few).logits[0].log_softmax(-1)
        finally:
            hook.remove()
            vars(body).pop("forward", None)


def _language_model(path: str, activations: str) -> Any:
    with no_progress_bars():
        model = load_model(path, dtype=torch.float32, activations=activations)
    if "logits_to_keep" not in inspect.signature(model.forward).parameters:
        raise ValueError(
            f"{path} is a {type(model).__name__}, not a causal language model that can be evaluated"
        )
    return model


def _tokenizer(path: str) -> Any:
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


def _body(model: Any) -> Any:
    """All that comes before the output layer."""
    embedding = model.get_input_embeddings()
    return next(child for child in model.children() if embedding in child.modules())
