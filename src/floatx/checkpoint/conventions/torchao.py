"""torchao's safetensors. The header describes each tensor of the dense model, under its name, and
part x of `P.weight` is stored as `P._weight_x`."""

from collections.abc import Iterator

from floatx._base.dtypes import OUTPUTS
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry

from .pool import CODE_FLOATS, Pool

METHODS = ("torchao",)

_LIST = "tensor_names"
_DTYPES = {
    "Float8Tensor": CODE_FLOATS,
    "Int8Tensor": ("int8",),
    "IntxUnpackedToInt8Tensor": ("int8",),
}
_CALIBRATION = ("act_quant_scale", "act_quant_zero_point")
_PARTS = {"qdata", "scale", "zero_point", "act_pre_scale", *_CALIBRATION}


def check(settings: Settings) -> None:
    """The config adds nothing to what the header says."""


def claim(pool: Pool) -> Iterator[Entry]:
    # The list itself may name only one shard's tensors.
    names = [key for key, text in pool.metadata.items() if '"_type"' in text]
    if not names or _LIST not in pool.metadata:
        return
    pool.spent_keys.add(_LIST)
    for name in names:
        description = pool.spend(name)
        if description.values.get("_type") != "Tensor":
            yield _weight(name, description, pool)


def _weight(name: str, description: Settings, pool: Pool) -> Entry:
    if (kind := str(description.values.get("_type"))) not in _DTYPES:
        raise description.error("_type", f"but of torchao's floatx reads {', '.join(_DTYPES)}")
    listed = description.words("_tensor_data_names")
    if not _PARTS.issuperset(listed):
        raise description.error("_tensor_data_names", f"but floatx knows only {sorted(_PARTS)}")
    module, dot, last = name.rpartition(".")
    prefix = f"{module}{dot}_{last}_"
    pool.drop(*(prefix + part for part in _CALIBRATION))
    codes = pool.take(f"{prefix}qdata", description).expect(*_DTYPES[kind])
    scale = pool.take(f"{prefix}scale", codes).expect(*OUTPUTS)

    fields = description.section("_data")
    options: dict[str, object] = {"block": fields.integers("block_size", len(codes.shape))}
    fields.require_understood()
    if "zero_point" in listed:
        options["zero_point"] = pool.take(f"{prefix}zero_point", codes).expect("int8")
    if "act_pre_scale" in listed:
        options["column_scale"] = pool.take(f"{prefix}act_pre_scale", codes)
    return pool.scaled(name, codes, codes.dtype, scale, **options)
