"""On a GPU, the usual caches are encoded straight into their rows: one launch, or two to check.

Whatever this leaves takes the general way, which also finds the words for a fault.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from floatx._base.backend import Fault, Handle
from floatx._base.dtypes import dtype_name
from floatx._interop.arrays import cuda
from floatx._ops.quantize import trellis
from floatx._ops.quantize.elements import encode_blocks_into, fits_one_launch
from floatx._ops.quantize.recipes import Recipe, find_recipe
from floatx._ops.quantize.verb import encoder_options
from floatx._qarray.scales import Scales
from floatx._qarray.values import Values, handle_of
from floatx._registry.formats import SCALE_RULES

from .rows import row_arrays

_MOST_VALUES_TRIED = 1 << 20  # a check encodes twice, which for more costs more than it saves

_Encoder = Callable[[Handle, bool], None]
"""It takes the target, and whether to check."""


def set_in_place(
    q: Values, places: Handle, x: Values, check: bool, options: dict[str, Any]
) -> bool:
    """Whether it could. If not, `q` is as it was."""
    targets, overlap = row_arrays(q).values(), cuda().namespace.may_share_memory
    if x.format.name != dtype_name(x.data.dtype) or x.format.family != "dense":
        return False
    if not (x.data.size and q.data.size and q.is_read_in_place()):
        return False
    if (check and x.data.size > _MOST_VALUES_TRIED) or any(overlap(a, x.data) for a in targets):
        return False
    if not (encoder := _encoder(q, x, encoder_options(q.format, options))):
        return False
    if q.loans:
        q.loans.note_writes(targets)
    try:
        encoder(cuda().placed(q.handle(), places, divide=q.scales is not None), check)
    except Fault:
        return False
    return True


def _encoder(q: Values, x: Values, options: dict[str, Any]) -> _Encoder | None:
    family, scales, source = q.format.family, q.scales, handle_of(x.data)
    if family == "trellis":
        return partial(trellis.encode_into, source, **options)
    if scales and (scales.divide or scales.zero_point is not None):
        return None
    if scales and q.owns_scales:
        recipe = _recipe_of(q, scales, options) if fits_one_launch(x, scales.block) else None
        return recipe and partial(encode_blocks_into, source, recipe=recipe)
    if options or "cuda" not in q.format.encodes_on:
        return None
    if family == "gguf":
        return partial(cuda().encode_gguf, source)
    if family == "rowwise":
        return lambda target, check: cuda().encode_rowwise(source, target, check, 1)
    if scales and (scales.bias is not None or scales.global_divide):
        return None
    return lambda target, check: cuda().encode_elements(source, target, True, False, check, 1)


def _recipe_of(q: Values, scales: Scales, options: dict[str, Any]) -> Recipe | None:
    """None unless `q` holds just what it makes."""
    if options.keys() - {"recipe"}:
        return None
    default = "compressed-tensors" if scales.global_divide else None
    recipe, bias = find_recipe(q.format, options.get("recipe", default)), scales.bias
    if dtype_name(scales.scale.dtype) != SCALE_RULES[recipe.rule]:
        return None
    if recipe.from_minimum != (bias is not None):
        return None
    if bias is not None and (bias.dtype != np.float32 or not bias.ndim):
        return None
    if (given := scales.global_scale) is not None:
        is_alike = given.dtype == np.float32 and scales.global_divide == recipe.global_divide
        if not (recipe.global_rule and is_alike):
            return None
    return recipe
