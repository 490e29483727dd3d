"""The trellis formats' rotation, as a step of its own."""

from typing import Any

from floatx._base.backend import Fault
from floatx._interop.devices import backend_of
from floatx._interop.output import Output, float32_output
from floatx._qarray.codebook import GROUP
from floatx._qarray.values import Values

from .quantize.trellis import refusal


def transform(name: str, source: Values, out: Any, threads: int, check: bool = True) -> Output:
    """Applies one of TCQ_MAPS to each run of 128 values."""
    cols = source.shape[-1] if source.shape else 1
    if cols % GROUP:
        raise ValueError(f"{name} needs rows of a multiple of {GROUP} values, not {cols}")
    output = float32_output(out, source.shape, source.arrays())
    if output.array.size:
        try:
            backend_of(output.array).tcq_transform(
                source.handle(), name, output.array, check, threads
            )
        except Fault as fault:
            raise refusal(source, fault.position, "its square to be a float32") from None
    return output
