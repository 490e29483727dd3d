"""Launches the encoders of elements and fused rows."""

import math

from floatx._base.arrays import Array
from floatx._base.backend import MAXIMA
from floatx._registry.formats import FORMAT_IDS, SCALE_RULES
from floatx.cuda.launch import launch, launch_checked, row_alignment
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
        **target.as_target(),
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
    launch_checked(
        check,
        "encode_elements",
        source.rows * source.threads_per_row(),
        source.argument,
        target.argument,
        lanes=source.lanes(),
        saturate=saturate,
        through_bf16=through_bf16,
        **source.constants,
        **target.as_target(),
    )


def encode_rowwise(source: Tensor, target: Tensor, check: bool, threads: int) -> None:
    out = target.layout.data
    launch_checked(
        check,
        "encode_rowwise",
        source.rows * source.lanes(),
        source.argument,
        out,
        to=FORMAT_IDS[target.layout.format],
        lanes=source.lanes(),
        out_alignment=row_alignment(out, out.shape[-1], 4),
        **source.constants,
    )
