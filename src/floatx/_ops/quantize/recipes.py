"""The published recipes that `quantize` offers for computed scales, by format."""

from typing import NamedTuple

from floatx._registry.formats import Traits


class Recipe(NamedTuple):
    rule: str
    """From a block's largest magnitude to its scale (include/floatx/recipes.h)."""
    multiplies: bool = False
    """The rule's factor multiplies the values, where most divide them."""
    through_bf16: bool = False
    """Scaled values are rounded to bfloat16 on their way to a code."""
    from_minimum: bool = False
    """The codes span the block's range, and its minimum is the bias."""
    global_rule: str | None = None
    global_divide: bool = False


_FLOATS = {
    "modelopt": Recipe("quotient"),
    "transformers": Recipe("reciprocal", multiplies=True),
    "ue8m0": Recipe("power_of_two"),
    "compressed-tensors": Recipe("bf16_quotient", through_bf16=True),
}
_MX = {
    "compressed-tensors": Recipe("mx_seven_quarters"),
    "ocp": Recipe("mx_floor"),
    "rceil": Recipe("mx_ceil"),
    "even": Recipe("mx_even"),
}
_UNSIGNED = {"minmax": Recipe("quotient", from_minimum=True)}

# The first of each is the default.
_RECIPES = {
    "float8_e4m3fn": _FLOATS,
    "float8_e5m2": _FLOATS,
    "float8_e4m3fnuz": _FLOATS,
    "float8_e5m2fnuz": _FLOATS,
    "float4_e2m1fn_x2": _FLOATS,
    "int8": {"absmax": Recipe("quotient")},
    "uint8": _UNSIGNED,
    "uint4_x2": _UNSIGNED,
    "mxfp8": _MX,
    "mxfp4": _MX,
    "nvfp4": {
        "modelopt": Recipe("nvfp4", global_rule="nvfp4_global"),
        "compressed-tensors": Recipe(
            "nvfp4_bf16", global_rule="nvfp4_bf16_global", global_divide=True
        ),
    },
}


def find_recipe(format: Traits, name: str | None) -> Recipe:
    recipes = _RECIPES.get(format.name)
    if recipes is None:
        raise ValueError(f"{format.name} has neither sign nor zero, so no recipe scales it")
    if name is None:
        return next(iter(recipes.values()))
    if not isinstance(name, str) or name not in recipes:
        raise ValueError(f"{format.name} has no recipe {name!r}, only {', '.join(recipes)}")
    return recipes[name]
