"""Launches the encoders of elements, fused rows and GGUF blocks."""

import math

from floatx._base.arrays import Array
from floatx._base.backend import MAXIMA
from floatx._registry.formats import FORMAT_IDS, REGISTRY, SCALE_RULES
from floatx.cuda.launch import ceil_div, lanes_for, launch, launch_checked
from floatx.cuda.ops.decode import as_floats
from floatx.cuda.places import launch_writer
from floatx.cuda.tensor import Tensor


def block_maxima(source: Tensor, target: Tensor, of: str, check: bool, threads: int) -> None:
    lanes, run = source.lanes(), target.layout.run
    sharing = lanes if run >= source.layout.cols else math.gcd(run // 4, lanes)
    launch_checked(
        check,
        "block_maxima",
        source.rows * source.threads_per_row(),
        source.argument,
        target.argument,
        lanes=lanes,
        sharing=sharing,
        of=MAXIMA.index(of),
        **source.constants,
        **target.as_target,
    )


def compute_scales(
    maxima: Array, rule: str, element: str, global_scale: Array | None, scales: Array, threads: int
) -> None:
    launch(
        "compute_scales",
        maxima.size,
        *(maxima, maxima.size, global_scale, scales),
        rule=list(SCALE_RULES).index(rule),
        element=FORMAT_IDS[element],
        dtype=FORMAT_IDS[SCALE_RULES[rule]],
    )


def encode_elements(
    source: Tensor, target: Tensor, saturate: bool, through_bf16: bool, check: bool, threads: int
) -> None:
    """Unlike the CPU's, this rounds a float64 only once in a plain cast."""
    _encode(
        *("encode_elements", source.rows * source.threads_per_row(), source, target, check),
        lanes=source.lanes(),
        saturate=saturate,
        through_bf16=through_bf16,
        checks_scales=target.places is not None,
    )


def encode_blocks(
    source: Tensor, target: Tensor, rule: str, multiplies: bool, through_bf16: bool, check: bool
) -> None:
    cols = source.layout.cols
    run = min(target.layout.run, cols)
    lanes = lanes_for(run, 16)
    _encode(
        *("encode_blocks", source.rows * ceil_div(cols, run) * lanes, source, target, check),
        lanes=lanes,
        rule=list(SCALE_RULES).index(rule),
        multiplies=multiplies,
        through_bf16=through_bf16,
    )


def encode_rowwise(source: Tensor, target: Tensor, check: bool, threads: int) -> None:
    lanes = source.lanes()
    _encode("encode_rowwise", source.rows * lanes, source, target, check, lanes=lanes)


def encode_gguf(source: Tensor, target: Tensor, check: bool) -> None:
    n_blocks = source.rows * source.layout.cols // REGISTRY[target.layout.format].block_values
    source = as_floats(source) if source.is_rotated else source
    _encode("encode_gguf", n_blocks, source, target, check)


def _encode(
    name: str, n_threads: int, source: Tensor, target: Tensor, check: bool, **constants: int
) -> None:
    constants |= source.constants | target.as_target
    launch_writer(
        target.places, check, name, n_threads, source.argument, target.argument, **constants
    )
