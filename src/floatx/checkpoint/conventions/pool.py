"""The tensors that no convention has claimed yet, and what conventions share."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from floatx._base.arrays import Shape
from floatx._base.dtypes import FLOATS
from floatx._base.errors import FormatError
from floatx._qarray.scales import full_block, grid_shape
from floatx._registry.formats import REGISTRY
from floatx.checkpoint.files.config import CONFIG, Settings, quantisation
from floatx.checkpoint.files.safetensors import FP4, fault_of
from floatx.checkpoint.files.stored import Entry, Stored, brief, parse_json

CODE_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
BYTES = ("uint8", "int8")
FP4_BYTES = ("uint8", FP4)
SQUARE_BLOCKS = ("fp8_block_scales", "fp8_pb_wo")
"""ModelOpt's algorithms whose `group_size` is the side of a block."""

# Where a method keeps the settings of single modules.
_OVERRIDES = {"gptq": "dynamic", "auto-round": "extra_config"}

# From element and scale dtype to format and values per scale.
_SCHEMES = {
    (f.kernel, f.scale_dtype): (f.name, f.block) for f in REGISTRY.values() if f.scale_dtype
}


class Pool:
    def __init__(
        self,
        stored: list[Stored],
        folder: Path,
        config: dict[str, Any] | None,
        metadata: dict[str, str],
    ) -> None:
        self.tensors = {tensor.name: tensor for tensor in stored}
        self.model = Settings(config or {}, folder / CONFIG)
        self.settings = quantisation(folder, config)
        self.method = self.settings.word("quant_method")
        self.metadata = metadata
        self.header = f"{stored[0].file.path if stored else folder}: the metadata"
        """The place of a fault in `metadata`."""

        self.is_quantised = bool(self.settings)
        self.has_tiles = False
        """Whether the writer is one that tiles its scales."""
        self.dropped: list[str] = []
        self.spent_keys: set[str] = set()
        self.notes: list[str] = []

    def ending_in(self, *suffixes: str) -> Iterator[tuple[str, Stored]]:
        """Each tensor with such a name, after the rest of its name. It stays in the pool."""
        for name in [name for name in self.tensors if name.endswith(suffixes)]:
            if name in self.tensors:
                suffix = next(filter(name.endswith, suffixes))
                yield name.removesuffix(suffix), self.tensors[name]

    def take(self, name: str, partner: Stored | Settings | None = None) -> Stored:
        """The only way in which a tensor becomes part of a weight."""
        if name not in self.tensors:
            place = partner.place if partner else self.header
            raise FormatError(f"{place} needs {brief(name)}, which is missing")
        tensor = self.tensors.pop(name)
        if fault := fault_of(tensor):
            raise tensor.error(fault)
        return tensor

    def take_if_there(self, name: str) -> Stored | None:
        return self.take(name) if name in self.tensors else None

    def drop(self, *names: str) -> None:
        self.dropped += [name for name in names if self.tensors.pop(name, None)]

    def spend(self, key: str) -> Settings:
        """The JSON object under a key of the metadata, which a converted file will not have."""
        self.spent_keys.add(key)
        place = f"{self.header} {brief(key)}"
        return Settings(parse_json(self.metadata[key], place), place)

    @cached_property
    def weight_schemes(self) -> list[Settings]:
        groups = self.settings.section("config_groups").sections()
        return [weights for group in groups if (weights := group.section("weights"))]

    @cached_property
    def declared_blocks(self) -> set[Shape]:
        """Every block that the config names. Which one a module has, its scale's shape tells: the
        config's own patterns come in too many syntaxes to be relied on."""
        blocks: set[Shape] = set()
        overrides = self.settings.section(_OVERRIDES.get(self.method, "quantized_layers"))
        for scheme in (self.settings, *self.weight_schemes, *overrides.sections()):
            is_square = scheme.word("quant_algo") in SQUARE_BLOCKS
            if is_square and "group_size" not in scheme.values:
                blocks.add((128, 128))
            for key, count in (("weight_block_size", 2), ("block_structure", 2), ("group_size", 1)):
                if sizes := scheme.integers(key, count):
                    if any(size < 1 and size != -1 for size in sizes):
                        raise scheme.error(key, "where a size is positive, or -1 for a whole axis")
                    blocks.add(2 * sizes if is_square and count == 1 else sizes)
        return blocks

    def block(self, shape: Shape, grid: Shape, scale: Stored) -> Shape:
        """What each entry of a grid covers."""
        axes = list(zip(shape, grid, strict=True))
        quotient = tuple(max(size // max(count, 1), 1) for size, count in axes)
        if all(count in (1, size) for size, count in axes):
            return quotient
        declared = [block for block in self.declared_blocks if len(block) <= len(shape)]
        grids = {b: grid_shape(shape, b) for b in (full_block(b, shape) for b in declared)}
        fitting = sorted(block for block in grids if grids[block] == grid)
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise scale.error(f"fits more than one of the config's blocks: {brief(fitting)}")
        fault = f"gives a grid of {grid} to a weight of shape {shape}"
        if declared:
            raise scale.error(
                f"{fault}, but the config's blocks {brief(sorted(declared))} "
                f"need {brief(sorted(grids.values()))}"
            )
        # Any other quotient may be a power of two with a short last block.
        for (size, count), run in zip(axes, quotient, strict=True):
            if count != 1 and (run * count != size or run & (run - 1)):
                raise scale.error(f"{fault}, and no config gives weight_block_size or group_size")
        return quotient

    def group_size(self, shape: Shape, n_groups: int, scale: Stored) -> int:
        """How many columns of a matrix share a scale."""
        return self.block(shape, (shape[0], n_groups), scale)[-1]

    def scaled(
        self, name: str, codes: Stored, element: str, scale: Stored, **options: Any
    ) -> Entry:
        """Element codes with their scale. Unless `block` is given, the config's are tried."""
        if scale.dtype == "uint8":  # an exponent, never a number
            scale = scale.viewed("float8_e8m0fnu")
        scale.expect(*FLOATS)
        shape = codes.shape
        if element == FP4 and shape:
            shape = (*shape[:-1], 2 * shape[-1])
        grid = grid_of(shape, scale)
        format, run = _SCHEMES.get((element, scale.dtype), (element, 0))
        if not (run and shape and grid == (*shape[:-1], -(-shape[-1] // run))):
            if element == FP4:
                raise scale.error(
                    f"is {scale.dtype} {scale.shape}, which is neither MXFP4's nor NVFP4's scale "
                    f"for a weight of shape {shape}"
                )
            format = element
            options["block"] = options.get("block") or self.block(shape, grid, scale) or None
        options |= {"scale": scale.viewed(shape=grid)}
        zero_point = options.get("zero_point")
        if zero_point and zero_point.shape == scale.shape:
            options["zero_point"] = zero_point.viewed(shape=grid)
        if element in CODE_FLOATS or codes.dtype == FP4:
            codes = codes.viewed("uint8")
        return Entry(name, format, shape, codes, options)


def grid_of(shape: Shape, scale: Stored) -> Shape:
    """The scale's shape at the weight's rank. One of lower rank runs along the first axes."""
    if math.prod(scale.shape) == 1:
        return (1,) * len(shape)
    if len(scale.shape) == len(shape):
        return scale.shape
    if scale.shape != shape[: len(scale.shape)]:
        raise scale.error(f"has shape {scale.shape}, which does not fit a weight of shape {shape}")
    return scale.shape + (1,) * (len(shape) - len(scale.shape))
