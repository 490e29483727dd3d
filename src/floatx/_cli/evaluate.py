"""Run models on a text, and measure how far their predictions are from a reference's."""

from __future__ import annotations

import argparse
import importlib.util
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import plot, plot_kl
from .progress import bar
from .text import plain, print_json, print_table, size

if TYPE_CHECKING:
    from floatx.calibrate.evaluation import Evaluation, Score
    from floatx.calibrate.uncertainty import Estimate

_MOST_DECIMALS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", metavar="REFERENCE", help="a GGUF file, or a Hugging Face folder or model id")
    add("models", metavar="MODEL", nargs="+", help="others with the same tokenizer")
    add("--text", required=True, metavar="FILE", help="UTF-8 text that no model was calibrated on")
    add("--context", type=int, default=512, metavar="N", help="tokens in a chunk (default: 512)")
    add("--chunks", type=int, metavar="N", help="the most chunks to run (default: 32)")
    add(
        "--activations",
        choices=("int8", "float32"),
        help="what quantised weights multiply (default: int8 for GGUF, as in llama.cpp)",
    )
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=Path, metavar="FILE.png", help="also draw KL divergence against size")
    add("--threads", type=int, metavar="N", help="the most threads that compute")


def run(arguments: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ImportError("evaluate needs PyTorch and transformers; install floatx[torch]")
    if arguments.plot:
        plot.check(arguments.plot)
    from floatx.calibrate.evaluation import evaluate

    with bar(in_bytes=False) as progress:
        result = evaluate(
            arguments.reference,
            arguments.models,
            arguments.text,
            context=arguments.context,
            chunks=arguments.chunks,
            activations=arguments.activations,
            threads=arguments.threads,
            progress=progress,
        )
    try:
        if arguments.json:
            print_json(_as_json(result))
        else:
            _print(result)
    finally:  # also when the reader has gone
        if arguments.plot:
            plot_kl.draw(result, arguments.plot)
    if broken := [score.name for score in result.models if score.kl is None]:
        raise ValueError(f"the logits of {', '.join(broken)} are not finite")


def _as_json(value: Any) -> Any:
    """Named tuples become objects. JSON has no infinity, so a perplexity that overflows is null."""
    if hasattr(value, "_asdict"):
        return {key: _as_json(part) for key, part in value._asdict().items()}
    if isinstance(value, list):
        return [_as_json(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print(result: Evaluation) -> None:
    head = ("model", "size", "mean KL", "99% KL", "same top, %", "perplexity", "ratio")
    name, n_bytes, _, _, _, perplexity, _ = _row(result.reference)
    reference = (name, n_bytes, "reference", "", "", perplexity, "")
    print_table([head, reference, *map(_row, result.models)], "<>>>>>>")
    print(
        f"\n{result.tokens:,} tokens scored, in {result.chunks:,} chunks of {result.context:,} "
        f"from {plain(result.text)}; standard errors in brackets"
    )
    if len({score.activations for score in result.models}) > 1:
        print("Note: only GGUF files had int8 activations; --activations treats all alike")


def _row(score: Score) -> tuple[str, ...]:
    return (
        score.name,
        size(score.bytes),
        _shown(score.kl) if score.kl else "not finite",
        _shown(score.kl_99),
        _shown(score.same_top, scale=100),
        _shown(score.perplexity),
        _shown(score.perplexity_ratio),
    )


def _shown(estimate: Estimate | None, scale: float = 1) -> str:
    """To the second digit of the error."""
    if estimate is None:
        return "-"
    value, error = scale * estimate.value, scale * estimate.error
    if not (error and value < 1e6):
        return f"{value:.3g} ({error:.2g})"
    decimals = min(max(1 - math.floor(math.log10(error)), 0), _MOST_DECIMALS)
    return f"{value:.{decimals}f} ({error:.{decimals}f})"
