"""Encodes packed integers, in two steps that can be taken apart: scales, and then codes."""

import operator
from typing import Any, NamedTuple

import numpy as np

from floatx import _cpu
from floatx._base.arrays import Array, Shape
from floatx._base.dtypes import OUTPUTS, output_name
from floatx._qarray.arrangements import n_words
from floatx._qarray.scales import full_block
from floatx._qarray.values import Values, describe, floats, rebuild
from floatx._registry.formats import REGISTRY, Traits

from .faults import naming_faults
from .hessian import Hessian
from .importance import checked_importance
from .levels import Spacing, feed_back

_FORMAT = REGISTRY["packed_int"]
_SEARCH = "search"


class Scheme(NamedTuple):
    """A value is `level * scale + bias`, for a whole level from `lowest` to `highest`."""

    bits: int
    group_size: int
    symmetric: bool
    """If so, there are no biases."""
    scale_dtype: str
    recipe: str

    @property
    def lowest(self) -> int:
        return -(2 ** (self.bits - 1)) if self.symmetric else 0

    @property
    def highest(self) -> int:
        return self.lowest + 2**self.bits - 1


class Grids(NamedTuple):
    """Where the levels of each group lie. Both are `[..., groups]`, in the stored dtype."""

    scale: Array
    """Never zero. With a bias, it may be negative."""
    bias: Array | None


def encode(
    x: Values,
    format: Traits,
    *,
    threads: int,
    check: bool,
    bits: Any = None,
    block: Any = None,
    symmetric: Any = None,
    scale_dtype: Any = None,
    recipe: str | None = None,
    importance: Any = None,
    hessian: Any = None,
) -> Values:
    scheme = check_scheme(x, bits, block, symmetric, scale_dtype, recipe)
    if hessian is not None:
        return _with_feedback(x, scheme, Hessian.of(hessian, x.shape, importance), threads)
    grids = choose_grids(x, scheme, threads, importance)
    if scheme.recipe == "mlx":  # which finds its codes before it rounds the scales
        exact = choose_grids(x, scheme._replace(scale_dtype="float32"), threads)
        return _packed(x.shape, scheme, grids, round_values(x, scheme, exact, threads).data)
    return round_values(x, scheme, grids, threads)


def check_scheme(
    x: Values,
    bits: Any = None,
    block: Any = None,
    symmetric: Any = None,
    scale_dtype: Any = None,
    recipe: str | None = None,
) -> Scheme:
    """Checks `quantize`'s options. None stands for the default."""
    if not x.shape:
        raise ValueError(f"{_FORMAT.name} needs rows of values, not one number")
    try:
        bits = 4 if bits is None else operator.index(bits)
    except TypeError:
        raise TypeError(f"bits must be an integer, not {bits!r}") from None
    if not 2 <= bits <= 8:
        raise ValueError(f"bits must be from 2 to 8, not {bits}")
    if not (symmetric is None or isinstance(symmetric, (bool, np.bool_))):
        raise TypeError(f"symmetric must be True or False, not {symmetric!r}")

    symmetric = symmetric is None or bool(symmetric)
    library, usual_size = ("compressed-tensors", 128) if symmetric else ("mlx", 64)
    if recipe not in (None, _SEARCH, library):
        raise ValueError(
            f"{_FORMAT.name} with {symmetric=} has no recipe {recipe!r}, only {_SEARCH}, {library}"
        )
    *heights, group_size = full_block(usual_size if block is None else block, x.shape)
    if any(height > 1 for height in heights):
        raise ValueError(f"a group of {_FORMAT.name} lies within one row, unlike block={block}")
    if scale_dtype is None:
        scale_dtype = x.format.name if x.format.name in OUTPUTS else "float32"
    try:
        return Scheme(bits, group_size, symmetric, output_name(scale_dtype), recipe or _SEARCH)
    except ValueError as error:
        raise ValueError(f"scale_{error}") from None


def choose_grids(x: Values, scheme: Scheme, threads: int, importance: Any = None) -> Grids:
    """The first step."""
    searches = scheme.recipe == _SEARCH
    if importance is not None:
        if not searches:
            raise ValueError(f"the recipe {scheme.recipe!r} has no use for importance=")
        importance = describe(checked_importance(importance, x.shape), "float32").handle()
    shape = (*x.shape[:-1], -(-x.shape[-1] // scheme.group_size))
    scale = np.empty(shape, OUTPUTS[scheme.scale_dtype])
    grids = Grids(scale, None if scheme.symmetric else np.empty_like(scale))
    target = _packed(x.shape, scheme, grids)
    with naming_faults(x, _FORMAT._replace(name=f"{_FORMAT.name} with {scale.dtype} scales")):
        _cpu.integer_scales(x.handle(), target.handle(), searches, importance, threads)
    return grids


def round_values(x: Values, scheme: Scheme, grids: Grids, threads: int) -> Values:
    """The second step: each value to its nearest level, ties to even. The result shares `grids`."""
    q = _packed(x.shape, scheme, grids)
    quotients = scheme.scale_dtype if scheme.recipe == "compressed-tensors" else "float32"
    with naming_faults(x, _FORMAT):
        _cpu.round_integers(x.handle(), q.handle(), quotients, threads)
    return q


def _with_feedback(x: Values, scheme: Scheme, hessian: Hessian, threads: int) -> Values:
    costs = hessian.feedback().costs if scheme.recipe == _SEARCH and x.shape[-1] else None
    grids = choose_grids(x, scheme, threads, costs)
    spacing = Spacing(scheme.lowest, scheme.highest)
    levels = feed_back(x, spacing, *grids, scheme.group_size, hessian, threads)
    units = Grids(np.ones_like(grids.scale), None)
    if grids.bias is not None:
        units = units._replace(bias=np.zeros_like(grids.bias))
    exact = scheme._replace(recipe=_SEARCH)
    return _packed(x.shape, scheme, grids, round_values(floats(levels), exact, units, threads).data)


def _packed(shape: Shape, scheme: Scheme, grids: Grids, words: Array | None = None) -> Values:
    """Without `words`, the codes are yet to be written."""
    if len(shape) == 1:  # the layout is of matrices
        one_row = Grids(grids.scale[None], None if grids.bias is None else grids.bias[None])
        return _packed((1, *shape), scheme, one_row, words)[0]
    if words is None:
        words = np.empty((*shape[:-1], n_words(shape[-1], scheme.bits)), np.int32)
    options = {"bits": scheme.bits, "group_size": scheme.group_size, **grids._asdict()}
    return rebuild(words, _FORMAT, shape=shape, **options)
