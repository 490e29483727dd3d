"""The tokens that a model is calibrated on, as `[passages, length]`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from floatx.checkpoint.models.blueprint import Blueprint

from .network import Network
from .text import opening, read_tokens
from .wish import FEWEST_TOKENS

_LENGTH = 512
_USUAL_TOKENS = (1 << 14, 1 << 15)
_MOST_READ = 1 << 20
"""Passages are spread over this many of a file's first tokens, or as many as are wanted."""
_PIECES = 4
"""Of a passage that the model writes. Short ones take fewer steps, and a step reads the model."""


def widest_input(model: Blueprint) -> int:
    return max(model.width, model.size("moe_intermediate_size", model.inner))


def shape_for(model: Blueprint, n_tokens: int | None) -> tuple[int, int]:
    """By default, there are two tokens for each column of the widest matrix that all meet."""
    share = model.n_experts // model.size("num_experts_per_tok") if model.n_experts else 1
    least, most = _USUAL_TOKENS
    n_tokens = n_tokens or min(max(2 * share * widest_input(model), least), most)
    length = min(_LENGTH, model.context)
    return -(-n_tokens // length), length


def from_file(path: Path, tokenizer: Any, model: Blueprint, shape: tuple[int, int]) -> Tensor:
    """Fewer than `shape` asks for, if the file is short."""
    bos, (n_wanted, length) = opening(tokenizer), shape
    tokens = read_tokens(path, tokenizer, max(n_wanted * length, _MOST_READ))
    if len(tokens) < FEWEST_TOKENS:
        raise ValueError(
            f"{path} has only {len(tokens):,} tokens, and calibration needs at least "
            f"{FEWEST_TOKENS:,}; give a longer text, or none so that the model writes its own"
        )
    if max(tokens) >= model.n_tokens:
        raise ValueError(
            f"the model has {model.n_tokens:,} tokens, "
            f"but its tokenizer finds number {max(tokens):,} in {path}"
        )
    n_own = length - len(bos)
    n_passages = min(n_wanted, len(tokens) // n_own)
    starts = (i * len(tokens) // n_passages for i in range(n_passages))
    return torch.tensor([bos + tokens[start : start + n_own] for start in starts])


def written(
    network: Network, tokenizer: Any, shape: tuple[int, int], report: Callable[[float], object]
) -> Tensor:
    """Samples of the model's own, which start as a document would."""
    (n_passages, length), model = shape, network.blueprint
    n_pieces, piece = n_passages * _PIECES, -(-length // _PIECES)
    marks = (tokenizer.bos_token_id, tokenizer.eos_token_id, 0)
    start = next(token for token in marks if token is not None and token < model.n_tokens)

    # The cache, which grows with depth, gets no more room than activations will later take.
    cached = 2 * model.n_layers * model.kv_heads * model.head_size
    at_once = max(n_pieces * min(6 * (model.width + model.inner), cached) // cached, 1)
    generator, n_done = torch.Generator(network.weights.device).manual_seed(0), 0

    def sample(_: Tensor, logits: Tensor) -> Tensor:
        nonlocal n_done
        network.require_finite(logits)
        report((n_done := n_done + len(logits)) / (n_pieces * piece))
        chosen = draw(logits.softmax(-1), 1, generator)
        return torch.zeros_like(logits).scatter_(1, chosen, 1)

    network.model.generation_config = GenerationConfig(max_new_tokens=piece, pad_token_id=start)
    with network.weights.keeping_some():
        batches = torch.full((n_pieces, 1), start, device=network.weights.device).split(at_once)
        pieces = [
            network.model.generate(
                batch,
                attention_mask=torch.ones_like(batch),
                logits_processor=LogitsProcessorList([sample]),
            )
            for batch in batches
        ]
    text = torch.cat(pieces)[:, 1:].reshape(n_passages, -1).cpu()
    bos = torch.tensor(opening(tokenizer), dtype=text.dtype).expand(n_passages, -1)
    return torch.cat([bos, text], 1)[:, :length].contiguous()


def draw(probabilities: Tensor, n: int, generator: torch.Generator) -> Tensor:
    """For each row. It takes one random number a draw, where `multinomial` takes one a token."""
    sums = probabilities.cumsum(-1)
    points = torch.rand((len(sums), n), generator=generator, device=sums.device) * sums[:, -1:]
    return torch.searchsorted(sums, points, right=True).clamp_(max=sums.shape[1] - 1)
