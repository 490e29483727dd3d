"""Encodes the element formats: plain casts, given scales and computed scales."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from floatx._base.arrays import Array, Shape
from floatx._base.backend import Fault, Handle
from floatx._base.dtypes import FLOATS
from floatx._interop.arrays import cuda, on_host
from floatx._interop.devices import backend_of, namespace_of
from floatx._ops.decode import as_float32, dequantize
from floatx._qarray.scales import full_block, grid_shape
from floatx._qarray.values import Values, describe
from floatx._registry.formats import SCALE_RULES, Traits, find_format

from .faults import must_check, naming_faults
from .hessian import Hessian
from .levels import SPACINGS, feed_back
from .recipes import Recipe, find_recipe

# Beyond this, or its reciprocal, some products with an e4m3 scale are not normal float32s.
_LARGEST_GLOBAL_SCALE = 2.0**117
_LONGEST_BLOCK_FOR_A_WARP = 1 << 15


def encode(
    x: Values,
    format: Traits,
    *,
    threads: int,
    check: bool,
    block: Any = None,
    scale: Any = None,
    global_scale: Any = None,
    saturate: bool = True,
    recipe: str | None = None,
    hessian: Any = None,
) -> Values:
    job = _Job(x, format, _empty_codes(x, format), saturate, threads, check)
    if hessian is None:
        return _rounded(job, block, scale, global_scale, recipe)
    if not saturate:
        raise ValueError("saturate=False is for casts and given scales; hessian= saturates")
    if format.kernel not in SPACINGS:
        raise TypeError(f"{format.name} has no use for hessian=")
    hessian = Hessian.of(hessian, x.shape)
    return job.with_feedback(_rounded(job, block, scale, global_scale, recipe), hessian)


def _rounded(job: "_Job", block: Any, scale: Any, global_scale: Any, recipe: str | None) -> Values:
    format = job.format
    if scale is None and (block is not None or format.scale_dtype):
        return job.with_computed_scales(find_recipe(format, recipe), block, global_scale)
    if recipe is not None and format.name != "nvfp4":  # there it tells how global_scale applies
        raise ValueError("a recipe computes scales, so it needs block= and takes no scale=")
    if scale is None and global_scale is None:
        return job.cast()
    divides = recipe is not None and find_recipe(format, recipe).global_divide
    return job.with_given_scales(
        scale=scale, block=block, global_scale=global_scale, global_divide=divides
    )


def fits_one_launch(x: Values, block: Shape) -> bool:
    """Whether `encode_blocks_into` takes these."""
    if on_host(x.data) or x.format.family != "dense" or not x.shape or not x.data.size:
        return False
    run, cols = block[-1], x.shape[-1]
    is_in_quads = run % 4 == 0 or run >= cols
    return set(block[:-1]) <= {1} and is_in_quads and min(run, cols) <= _LONGEST_BLOCK_FOR_A_WARP


def encode_blocks_into(x: Handle, target: Handle, check: bool, recipe: Recipe) -> None:
    """On a GPU: fills the codes of a target, and its scales, whose dtype is the recipe's."""
    cuda().encode_blocks(x, target, recipe.rule, recipe.multiplies, recipe.through_bf16, check)


def nvfp4_global_scale(amax: float, recipe: str | None = None) -> Array:
    """The global scale for values whose largest magnitude is `amax`, to share among tensors."""
    x = describe(np.full(16, amax, np.float32), "float32")
    q = encode(x, find_format("nvfp4"), threads=1, check=True, recipe=recipe)
    return np.asarray(q.operand("global_scale"))


@dataclass
class _Job:
    x: Values
    format: Traits
    codes: Array
    saturate: bool
    threads: int
    check: bool

    def cast(self) -> Values:
        x = self.x
        if x.format.name == "float64" and on_host(x.data):  # CUDA's kernel does this itself
            x = describe(_round_to_odd(x.data), "float32")
        if self.codes.size:
            source = x.handle(keep_rows=False)
            self._round(source, describe(self.codes.reshape(source.rows, -1), self.format))
        return describe(self.codes, self.format)

    def with_given_scales(self, **scaling: Any) -> Values:
        q = describe(self.codes, self.format, **scaling)
        if must_check(self.x, self.check):
            check_given_scales(q)
        self._round(self.x.handle(), describe(self.codes, self.format, divide=True, **scaling))
        return q

    def with_computed_scales(self, recipe: Recipe, block: Any, global_scale: Any) -> Values:
        format, shape = self.format, self.x.shape or (1,)
        if not self.saturate:
            raise ValueError("saturate=False is for casts and given scales; recipes saturate")
        if global_scale is not None and not recipe.global_rule:
            raise ValueError(f"{format.name} takes a global_scale only beside a given scale")
        sizes = full_block(format.block if block is None else block, shape)
        if format.scale_dtype and sizes != full_block(format.block, shape):
            raise ValueError(
                f"{format.name} has a scale for every {format.block} values, not {block}"
            )

        if q := self._in_one_launch(recipe, sizes, global_scale):
            return q

        factors, least = self._ranges(sizes) if recipe.from_minimum else (self._maxima(sizes), None)
        if global_scale is not None:
            global_scale = self._checked_global_scale(global_scale)
        elif recipe.global_rule:
            global_scale = self._scales(_greatest(factors), recipe.global_rule).reshape(())
        scale = self._scales(factors, recipe.rule, global_scale)

        inverse = self._grid(factors, sizes, divide=not recipe.multiplies, zero_point=least)
        self._round(self.x.handle(), inverse, recipe.through_bf16)
        return describe(
            self.codes,
            format,
            scale=scale,
            block=sizes,
            bias=least,
            global_scale=global_scale,
            global_divide=recipe.global_divide,
        )

    def with_feedback(self, q: Values, hessian: Hessian) -> Values:
        """Gives `q`, which has this job's codes, other codes for the same scales."""
        shape, whole = self.x.shape, tuple(max(size, 1) for size in self.x.shape)
        self._maxima(whole)  # which refuses what is not finite
        block = q.scales.block if q.scales else whole
        scale = _effective_scales(q) if q.scales else np.ones(grid_shape(shape, block), "f4")
        bias = q.operand("bias")
        homes = np.ix_(*(np.arange(n) // size for n, size in zip(shape[:-1], block, strict=False)))
        grids = scale[homes], None if bias is None else bias[homes]
        spacing = SPACINGS[self.format.kernel]
        levels = feed_back(self.x, spacing, *grids, block[-1], hessian, self.threads)
        replace(self, x=describe(levels, "float32"), format=find_format(self.format.kernel)).cast()
        return q

    def _in_one_launch(self, recipe: Recipe, block: Shape, global_scale: Any) -> Values | None:
        """None where a GPU cannot, or has met a fault for which the steps are to find words."""
        x, xp = self.x, namespace_of(self.codes)
        if not fits_one_launch(x, block) or (recipe.global_rule and global_scale is None):
            return None
        grid = grid_shape(x.shape, block)
        q = describe(
            self.codes,
            self.format,
            scale=xp.empty(grid, FLOATS[SCALE_RULES[recipe.rule]]),
            block=block,
            bias=xp.empty(grid, np.float32) if recipe.from_minimum else None,
            global_scale=None if global_scale is None else self._checked_global_scale(global_scale),
            global_divide=recipe.global_divide,
        )
        try:
            encode_blocks_into(x.handle(), q.handle(), self.check, recipe)
        except Fault:
            return None
        return q

    def _grid(self, numbers: Array, block: Shape, **scaling: Any) -> Values:
        """The codes with `numbers` for scales, which tells kernels the block of each value."""
        return describe(self.codes, self.format.kernel, scale=numbers, block=block, **scaling)

    def _maxima(self, block: Shape, of: str = "magnitudes") -> Array:
        grid = grid_shape(self.x.shape or (1,), block)
        maxima: Array = namespace_of(self.codes).full(grid, -np.inf, np.float32)
        with naming_faults(self.x, self.format):
            backend_of(maxima).block_maxima(
                self.x.handle(), self._grid(maxima, block).handle(), of, self.check, self.threads
            )
        return maxima

    def _ranges(self, block: Shape) -> tuple[Array, Array]:
        """The width and the minimum of each block."""
        xp = namespace_of(self.codes)
        greatest, negated = self._maxima(block, "values"), self._maxima(block, "negated")
        # Added by a decoder, as the caller's own arithmetic may flush subnormals.
        ones = xp.ones(greatest.shape, np.uint8)
        widths = dequantize(ones, "uint8", scale=greatest, bias=negated, threads=self.threads)
        if must_check(self.x, self.check) and xp.isinf(widths).any():
            index = xp.argwhere(xp.isinf(widths))[0].tolist()
            raise ValueError(f"the range of block {index} is too large for {self.format.name}")
        return widths, (negated.view(np.uint32) ^ 0x80000000).view(np.float32)

    def _scales(self, maxima: Array, rule: str, global_scale: Array | None = None) -> Array:
        """Also overwrites `maxima` with the factors to apply."""
        backend = backend_of(maxima)
        scales: Array = namespace_of(maxima).empty(maxima.shape, FLOATS[SCALE_RULES[rule]])
        backend.compute_scales(maxima, rule, self.format.kernel, global_scale, scales, self.threads)
        return scales

    def _checked_global_scale(self, given: Any) -> Array:
        scales = describe(self.codes, self.format.kernel, global_scale=given).scales
        assert scales is not None
        assert scales.global_scale is not None
        if must_check(self.x, self.check):
            number = float(scales.global_scale.reshape(()))
            if not 1 / _LARGEST_GLOBAL_SCALE <= number <= _LARGEST_GLOBAL_SCALE:
                raise ValueError(f"global_scale must lie between 2**-117 and 2**117, not {number}")
        return as_float32(scales.global_scale).reshape(())

    def _round(self, source: Handle, target: Values, through_bf16: bool = False) -> None:
        with naming_faults(self.x, self.format):
            backend_of(self.codes).encode_elements(
                source, target.handle(), self.saturate, through_bf16, self.check, self.threads
            )


def _empty_codes(x: Values, format: Traits) -> Array:
    row_bytes = format.row_bytes(x.shape[-1] if x.shape else 1)
    shape = (*x.shape[:-1], row_bytes) if x.shape else ()
    codes: Array = namespace_of(x.data).empty(shape, "i1" if format.name == "int8" else "u1")
    return codes


def _greatest(magnitudes: Array) -> Array:
    """As an array of one. Compared as integers, which no flush-to-zero mode affects."""
    greatest: Array = namespace_of(magnitudes).zeros(1, np.int32)
    if magnitudes.size:
        greatest[...] = magnitudes.view(np.int32).max()
    return greatest.view(np.float32)


def _round_to_odd(wide: Array) -> Array:
    """As float32, cut short and with the last bit set if inexact. Rounding that again to a much
    narrower format gives what rounding `wide` once would."""
    with np.errstate(all="ignore"):
        narrow = wide.astype(np.float32)
        bits = narrow.view(np.uint32)
        bits -= abs(narrow) > abs(wide)
        bits |= narrow != wide
    return narrow


def _effective_scales(q: Values) -> Array:
    """As float32, with the global scale in them."""
    scales = q.scales
    assert scales is not None
    numbers: Array = dequantize(
        namespace_of(q.data).ones(scales.scale.shape, np.uint8),
        "uint8",
        scale=scales.scale,
        global_scale=scales.global_scale,
        global_divide=scales.global_divide,
    )
    return numbers


def check_given_scales(q: Values) -> None:
    """Raises ValueError for the first scale that values cannot be divided by."""
    scales, xp = q.scales, namespace_of(q.data)
    assert scales is not None
    name = "scale" if scales.global_scale is None else "scale with global_scale"
    numbers = _effective_scales(q)
    magnitudes = numbers.view(np.uint32) & 0x7FFFFFFF
    bad = xp.argwhere((magnitudes == 0) | (magnitudes >= 0x7F800000))
    if len(bad):
        index = bad[0].tolist()
        raise ValueError(
            f"{name} must be finite and not zero, but is {float(numbers[tuple(index)])} at {index}"
        )
