"""What llama.cpp does to the inputs of a quantised matrix, on a CPU."""

from torch import Tensor


def through_int8(x: Tensor, block: int) -> Tensor:
    """`block` is the weights' own. So one huge input coarsens 255 others, or only 31."""
    blocks = x.unflatten(-1, (-1, block))
    steps = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return (blocks / steps).round_().mul_(steps).flatten(-2)
