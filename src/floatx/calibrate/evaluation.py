"""How far models' predictions are from a reference's, by llama-perplexity's method.

All the models take each chunk of text in turn. So the reference runs once, and only three numbers
are kept for each token.
"""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from floatx._base.arrays import Array
from floatx.checkpoint.files.stored import brief

from .predictor import Predictor
from .settings import running
from .text import read_tokens, tokenize
from .uncertainty import Estimate

_USUAL_CHUNKS, _FEWEST_CHUNKS, _SHORTEST_CONTEXT = 32, 2, 4


class Score(NamedTuple):
    """The estimates are None for a model whose logits were not finite."""

    name: str
    bytes: int
    activations: str
    kl: Estimate | None = None
    kl_99: Estimate | None = None
    same_top: Estimate | None = None
    perplexity: Estimate | None = None
    perplexity_ratio: Estimate | None = None
    kl_by_chunk: list[float] | None = None


class Evaluation(NamedTuple):
    text: str
    context: int
    chunks: int
    tokens: int
    """Those that were scored."""
    reference: Score
    models: list[Score]


def evaluate(
    reference: str | os.PathLike[str],
    models: Sequence[str | os.PathLike[str]],
    text: str | os.PathLike[str],
    *,
    context: int = 512,
    chunks: int | None = None,
    activations: str | None = None,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Scores the second half of each of the first `chunks` runs of `context` tokens in a file.

    `progress` is called with the chunks done and the chunks in all.
    """
    if context < _SHORTEST_CONTEXT:
        raise ValueError(f"context must be at least {_SHORTEST_CONTEXT}, not {context}")
    if chunks is not None and chunks < _FEWEST_CHUNKS:
        raise ValueError(f"chunks must be at least {_FEWEST_CHUNKS}, not {chunks}")
    os.stat(text)  # before a model is downloaded
    with running(threads, "evaluate fewer models at once"):
        first = Predictor(reference, activations)
        _check_context(first, context)
        tokens = _chunks(text, first, context, chunks)
        predictors = [first]
        for model in models:
            predictors.append(other := Predictor(model, activations))
            _check_context(other, context)
            _check_alike(first, other, tokens)
        measures = _measure(predictors, tokens, progress or (lambda done, total: None))
    scores = [_score(*pair, measures[0]) for pair in zip(predictors, measures, strict=True)]
    n_scored = measures[0, 0].size
    return Evaluation(os.fspath(text), context, len(tokens), n_scored, scores[0], scores[1:])


def _chunks(
    text: str | os.PathLike[str], reference: Predictor, context: int, wanted: int | None
) -> Tensor:
    """A model's BOS goes before the text, and then in place of each chunk's first token."""
    most, bos = (wanted or _USUAL_CHUNKS) * context, reference.bos
    tokens = bos + read_tokens(text, reference.tokenizer, most - len(bos))
    n_chunks = len(tokens) // context
    if n_chunks < _FEWEST_CHUNKS:
        raise ValueError(
            f"{text} has only {len(tokens) - len(bos):,} tokens, and {_FEWEST_CHUNKS} chunks of "
            f"{context:,} are the least; give more text or a shorter context"
        )
    if wanted and n_chunks < wanted:
        warnings.warn(f"{text} fills only {n_chunks} of the {wanted:,} chunks", stacklevel=3)
    if max(tokens) >= reference.n_tokens:
        raise ValueError(
            f"{reference.name} has {reference.n_tokens:,} tokens, "
            f"but its tokenizer finds number {max(tokens):,} in {text}"
        )
    chunks = torch.tensor(tokens[: n_chunks * context]).view(n_chunks, context)
    chunks[:, : len(bos)] = torch.tensor(bos)
    return chunks


def _check_context(model: Predictor, context: int) -> None:
    if model.longest_context and context > model.longest_context:
        raise ValueError(
            f"{model.name} takes a context of at most {model.longest_context:,}, not {context:,}"
        )


def _check_alike(reference: Predictor, model: Predictor, chunks: Tensor) -> None:
    """Added tokens may differ, as fine-tunes give names to spare ones."""
    refusal = f"{model.name} cannot be compared with {reference.name}"
    if model.n_tokens != reference.n_tokens:
        raise ValueError(
            f"{refusal}: its vocabulary has {model.n_tokens:,} tokens, not {reference.n_tokens:,}"
        )
    ours, theirs = reference.tokenizer, model.tokenizer
    added = {*ours.get_added_vocab().values(), *theirs.get_added_vocab().values()}
    differing = ours.get_vocab().items() ^ theirs.get_vocab().items()
    if numbers := {number for _, number in differing} - added:
        number = min(numbers)
        found, expected = (brief(t.convert_ids_to_tokens(number)) for t in (theirs, ours))
        raise ValueError(f"{refusal}: its token {number} is {found}, not {expected}")
    for text in ours.decode(chunks[:, 1:].tolist()):
        if tokenize(text, theirs) != tokenize(text, ours):
            raise ValueError(f"{refusal}: its tokenizer splits the text differently")
    if model.bos != reference.bos:
        warnings.warn(
            f"{model.name} starts a text differently from {reference.name}, "
            "whose rule for BOS is used for both",
            stacklevel=3,
        )


def _measure(
    predictors: Sequence[Predictor], chunks: Tensor, progress: Callable[[int, int], None]
) -> Array:
    """Of shape `[predictors, 3, chunks, positions]`. The first predictor is the reference."""
    n_chunks, context = chunks.shape
    positions = torch.arange(context // 2, context - 1)
    measures = np.empty((len(predictors), 3, n_chunks, len(positions)))
    progress(0, n_chunks)
    for i, chunk in enumerate(chunks):
        streams, done = [p.predict(chunk, positions) for p in predictors], 0
        for expected in streams[0]:
            if not expected.amin().isfinite():
                raise ValueError(
                    f"the logits of {predictors[0].name}, the reference, are not finite"
                )
            span = slice(done, done + len(expected))
            following, done = chunk[positions[span] + 1], span.stop
            for k, stream in enumerate(streams):
                found = next(stream) if k else expected
                measures[k, :, i, span] = _compare(expected, found, following).numpy()
        for stream in streams:
            stream.close()
        progress(i + 1, n_chunks)
    return measures


def _compare(expected: Tensor, found: Tensor, following: Tensor) -> Tensor:
    """For each row of log-probabilities: KL divergence, whether the top tokens are the same, and
    the loss on the token that follows."""
    # With p and q's difference, which sums to zero, the rounding of their normalisers cancels.
    p = expected.exp()
    kl = found.exp().sub_(p).addcmul_(p, expected - found).sum(-1)
    same_top = expected.argmax(-1) == found.argmax(-1)
    loss = -found.gather(-1, following[:, None])[:, 0]
    return torch.stack([kl.clamp(min=0), same_top, loss])


def _score(model: Predictor, measures: Array, reference: Array) -> Score:
    score = Score(model.name, model.n_bytes, model.activations)
    if not np.isfinite(measures).all():
        return score
    (kl, same_top, loss), (_, _, reference_loss) = measures, reference
    return score._replace(
        kl=Estimate.of_mean(kl),
        kl_99=Estimate.of_quantile(kl, 0.99),
        same_top=Estimate.of_mean(same_top),
        perplexity=Estimate.of_mean(loss).exp(),
        perplexity_ratio=Estimate.of_mean(loss - reference_loss).exp(),
        kl_by_chunk=kl.mean(axis=1).tolist(),
    )
