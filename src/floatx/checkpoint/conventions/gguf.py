"""What GGUF's table of tensors leaves unsaid: NVFP4's second scale, and ComfyUI's true shapes."""

import math
import re
from collections.abc import Mapping

from floatx._base.arrays import Array, Shape
from floatx._base.errors import FormatError
from floatx._qarray.values import describe
from floatx._registry.formats import REGISTRY
from floatx.checkpoint.files.gguf import Field
from floatx.checkpoint.files.stored import Derived, Entry, brief, is_shape

_NVFP4 = "gguf_nvfp4"
_TRUE_SHAPE = "comfy.gguf.orig_shape."
# Names from safetensors' conventions, which a converter that did not know them has passed on.
_FOREIGN_SCALE = re.compile(r"weight_\w*(scale|zero)\w*|q?scale_weight")


def interpret(
    stored: Mapping[str, Entry], fields: Mapping[str, Field]
) -> tuple[dict[str, Entry], list[str]]:
    """The dense model's tensors, and the names that it drops."""
    entries = dict(stored)
    for key, field in fields.items():
        if key.startswith(_TRUE_SHAPE):
            entry = entries.get(key.removeprefix(_TRUE_SHAPE))
            if entry is None:
                raise FormatError(f"{field.file.path}: the key {brief(key)} names no tensor")
            entries[entry.name] = _reshaped(entry, _true_shape(entry, key, field))
    dropped = [name for name in companions(stored) if name.endswith(".input_scale")]
    return with_scales(entries), dropped


def with_scales(stored: Mapping[str, Entry]) -> dict[str, Entry]:
    """Without the companions, and with each scale a part of its weight."""
    owners = companions(stored)
    entries = {name: entry for name, entry in stored.items() if name not in owners}
    for name, owner in owners.items():
        if name.endswith(".scale"):
            entries[owner] = _scaled(entries[owner], stored[name])
    return entries


def companions(stored: Mapping[str, Entry]) -> dict[str, str]:
    """From each scale of an NVFP4 weight to that weight. Beside any other type, `scale` is a
    parameter of the model, as in Gemma 4 and BitNet."""
    owners = {}
    for name, entry in stored.items():
        parent, _, last = name.rpartition(".")
        weight = stored.get(f"{parent}.weight") or stored.get(parent)
        if weight is None or last in ("weight", "bias"):
            continue
        if weight.format == _NVFP4 and last in ("scale", "input_scale"):
            owners[name] = weight.name
        elif weight.format == _NVFP4 or _FOREIGN_SCALE.fullmatch(last):
            raise entry.data.error(
                f"lies beside the {weight.format} weight {brief(weight.name)}, "
                "in no layout that floatx knows"
            )
    return owners


def _scaled(weight: Entry, scale: Entry) -> Entry:
    scale.require_readable()
    if scale.format != "float32" or scale.shape not in ((), (1,), weight.shape[:-2]):
        raise scale.data.error(
            f"is {scale.format} of shape {scale.shape}, where one float32 is expected, "
            f"or one for each matrix of the weight of shape {weight.shape}"
        )
    if "row_scale" in (weight.options or {}):
        raise scale.data.error(f"is a second scale for {brief(weight.name)}")
    grid = (*scale.shape, *(1,) * len(weight.shape))[: len(weight.shape) - 1]
    return weight.with_options(row_scale=scale.data.viewed(shape=grid))


def _true_shape(entry: Entry, key: str, field: Field) -> Shape:
    shape = field.value()
    is_valid = field.kind == "array of i32" and is_shape(shape)
    if not is_valid or math.prod(shape) != math.prod(entry.shape):
        raise FormatError(
            f"{field.file.path}: {brief(key)} is {brief(shape)}, where an array of INT32 is "
            f"expected that is a shape of {math.prod(entry.shape)} values"
        )
    return tuple(shape)


def _reshaped(entry: Entry, shape: Shape) -> Entry:
    if shape == entry.shape:
        return entry
    if not entry.is_quantised:
        return entry._replace(shape=shape, data=entry.data.viewed(shape=shape))
    format = REGISTRY[entry.format]
    if shape and shape[-1] % format.block == 0 and not format.row_extra_bytes:
        rows = entry.data.viewed(shape=(*shape[:-1], format.row_bytes(shape[-1])))
        return entry._replace(shape=shape, data=rows)
    values = Derived(_decoded, (entry.data, entry.format, shape))
    return entry._replace(shape=shape, options={"format": "float32", "data": values})


def _decoded(data: Array, format: str, shape: Shape) -> Array:
    """For blocks that run across the ends of rows, as those of no QArray do."""
    values = describe(data, format).decoded().reshape(shape)
    values.flags.writeable = False
    return values
