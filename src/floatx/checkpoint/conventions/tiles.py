"""Scales in the order that NVIDIA's GPUs read them, also called swizzled.

The grid is padded to tiles of 128 rows and 4 columns, which follow one another row by row. Within a
tile, row r lies at 16 * (r % 32) + 4 * (r // 32).
"""

from floatx._base.arrays import Array, Shape
from floatx._registry.formats import REGISTRY
from floatx.checkpoint.files.stored import Derived, Entry, Stored

from .pool import Pool


def tiled(codes: Stored, format: str, scale: Stored) -> Entry:
    """A matrix of MXFP8 or NVFP4. A scale of bytes holds the bits of the format's own type."""
    traits = REGISTRY[format]
    rows, n_bytes = codes.expect(codes.dtype, rank=2).shape
    cols = traits.cols(n_bytes)
    grid = (rows, -(-cols // traits.block))
    scale = scale.expect(str(traits.scale_dtype), "uint8").viewed(traits.scale_dtype)
    if scale.shape != _padded(grid):
        raise scale.error(
            f"has shape {scale.shape}, where tiles for a grid of {grid} have {_padded(grid)}"
        )
    options = {"scale": Derived(_untile, (scale, *grid))}
    return Entry(codes.name, format, (rows, cols), codes.viewed("uint8"), options)


def require_row_major(scales: list[Stored], pool: Pool) -> None:
    """Of scales that nothing marks as tiled. Those of most layers have the same shape either way,
    and read in the wrong order they give weights of a plausible size."""
    could_be = all(len(s.shape) == 2 and s.shape == _padded(s.shape) for s in scales)
    if scales and pool.has_tiles:
        raise scales[0].error(
            "may be swizzled, like others of this checkpoint, but nothing says that it is"
        )
    if scales and could_be and not pool.settings:
        raise scales[0].error(
            "may be swizzled or row-major, and no config or marker says which. A config.json "
            'beside the file settles it: {"quantization_config": {"quant_method": "modelopt"}} '
            'means row-major; NVFP4 as ComfyUI has it also needs "checkpoint_weight_scale_layout": '
            '"swizzled" and "swap_weight_nibbles": true in that section'
        )


def _padded(grid: Shape) -> Shape:
    rows, cols = grid
    return rows + -rows % 128, cols + -cols % 4


def _untile(scale: Array, rows: int, cols: int) -> Array:
    tiles = scale.view("u4").reshape(len(scale) // 128, scale.shape[1] // 4, 32, 4)
    in_order = tiles.transpose(0, 3, 2, 1).copy().view(scale.dtype).reshape(scale.shape)
    return in_order[:rows, :cols].copy()
