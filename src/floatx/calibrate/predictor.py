"""A checkpoint as something that predicts the next token."""

import inspect
import os
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from floatx._registry.formats import find_format
from floatx.checkpoint.contents import read_contents
from floatx.torch import Linear, load_model
from floatx.torch._experts import Projection
from floatx.torch._packed import Packed

from .rounding import through_int8
from .settings import no_progress_bars
from .text import opening, tokenizer_of

_POSITIONS_AT_ONCE = 256


class Predictor:
    """It computes in float32, as bfloat16's own rounding would hide that of a good file."""

    def __init__(self, path: str | os.PathLike[str], activations: str | None) -> None:
        """By default a GGUF file has its activations rounded, as it would in llama.cpp."""
        contents = read_contents(path, as_model=True)
        self.name = os.fspath(path)
        self.n_bytes = sum(file.size for file in contents.files)
        self.activations = activations or ("int8" if contents.is_gguf else "float32")
        as_llama_cpp = contents.is_gguf and self.activations == "int8"
        self._model = _language_model(self.name, "float32" if as_llama_cpp else self.activations)
        if as_llama_cpp:
            _round_inputs(self._model)
        self.tokenizer = tokenizer_of(self.name)
        self.bos = opening(self.tokenizer)
        config = self._model.config.get_text_config()
        self.n_tokens: int = config.vocab_size
        self.longest_context: int | None = getattr(config, "max_position_embeddings", None)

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


def _round_inputs(model: Any) -> None:
    """floatx's own int8 has a scale for every 32 inputs, and would flatter the K and IQ types."""
    for module in model.modules():
        if isinstance(module, Linear | Projection) and isinstance(module.packed, Packed):
            block = find_format(module.packed.format).block
            if block > 1:
                module.register_forward_pre_hook(
                    lambda _, inputs, block=block: (through_int8(inputs[0], block), *inputs[1:])
                )


def _body(model: Any) -> Any:
    """All that comes before the output layer."""
    embedding = model.get_input_embeddings()
    return next(child for child in model.children() if embedding in child.modules())
