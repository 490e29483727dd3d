"""Shows results: a table as they come, and the README's chart."""

from collections.abc import Iterable
from pathlib import Path

from .harness import Result

# Contenders that only move as many bytes.
CEILINGS = ("astype", "copyto", "fill", "write and sync")

HEADING = f"{'':<46}{'floatx':>8}  {'unit':<13}{'against':<34}{'speed':>8}{'ratio':>9}  target"

# Each bar's label, and the suite, case and peer that it shows.
BARS = {
    "FP8 to bfloat16 / PyTorch": ("elements", "block FP8, fresh output", "PyTorch"),
    "NVFP4 to bfloat16 / PyTorch": ("elements", "NVFP4, fresh output", "PyTorch"),
    "Decode Q4_K / gguf package": ("gguf", "q4_k", "gguf"),
    "Decode IQ2_XXS / ggml": ("gguf", "iq2_xxs", "ggml"),
    "Decode Q6_K / ggml": ("gguf", "q6_k", "ggml"),
    "Encode Q4_K / ggml": ("encode", "q4_k, with importance", "ggml"),
    "float32 to FP8 / PyTorch": ("encode", "float32 to e4m3", "PyTorch"),
    "Encode TCQ / plain C": ("tcq", "encode tcq3", "plain C"),
    "embedding_bag / PyTorch": ("embeddings", "geometric mean", "PyTorch"),
    "Q4_0 matrix x vector / ggml": ("linear", "q4_0, int8, 1 row", "ggml q4_0"),
    "Q4_K matrix x vector / ggml": ("linear", "q4_k, int8, 1 row", "ggml q4_k"),
}


def rows(result: Result) -> Iterable[str]:
    """One line for each contender."""
    start = f"{result.case:<46}{next(iter(result.speeds.values())):8.3g}  {result.unit:<13}"
    if len(result.speeds) == 1:
        yield start
    for name, ratio in result.ratios().items():
        target = result.targets.get(name)
        verdict = f"{target:g}x {'met' if ratio >= target else 'MISSED'}" if target else ""
        label = f"{name} (ceiling)" if name in CEILINGS else name
        yield f"{start}{label:<34}{result.speeds[name]:8.3g}{ratio:8.2f}x  {verdict}".rstrip()
        start = " " * len(start)


def draw(results: dict[str, list[Result]], cpu: str, path: Path) -> None:
    """Draws BARS, all of which must be among each suite's `results`."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    ratios = [
        next(result for result in results[suite] if result.case == case).ratios()[peer]
        for suite, case, peer in BARS.values()
    ]
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(BARS), [ratio - 1 for ratio in ratios], left=1, color="#2a6fb0")
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlim=(min(1, *ratios), 1.5 * max(ratios)))
    axes.set_xticks(
        ticks := [t for t in (1, 2, 5, 10, 20, 50) if t < max(ratios)], map("{}x".format, ticks)
    )
    axes.set_xlabel(f"Speed against the peer, on one core of {cpu}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "floatx"}):
        figure.savefig(path, metadata={"Date": None})
