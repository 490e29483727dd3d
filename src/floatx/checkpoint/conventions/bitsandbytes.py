"""bitsandbytes: NF4 and FP4, whose tensors describe themselves, and int8."""

from collections.abc import Iterator
from typing import Any

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry, brief, is_shape

from .pool import Pool

METHODS = ("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit")


def check(settings: Settings) -> None:
    """The config adds nothing to what the tensors say."""


def claim(pool: Pool) -> Iterator[Entry]:
    states = (f".quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
    for name, stored in pool.ending_in(*states):
        state = Settings(pool.take(stored.name).json(), stored.place)
        if not is_shape(shape := state.values.get("shape", ())) or not shape:
            raise stored.error(f"gives the shape {brief(shape)}")
        codes = pool.take(name, stored)
        options: dict[str, Any] = {
            "scale": pool.take(f"{name}.absmax", codes),
            "levels": pool.take(f"{name}.quant_map", codes),
            "group_size": state.integer("blocksize"),
        }
        if "nested_blocksize" in state.values:
            options |= {
                "nested_levels": pool.take(f"{name}.nested_quant_map", codes),
                "nested_scale": pool.take(f"{name}.nested_absmax", codes),
                "nested_group_size": state.integer("nested_blocksize"),
                "nested_offset": state.values.get("nested_offset"),
            }
        # bnb_4bit_quant_storage gives the same bytes any dtype.
        codes = codes.viewed("uint8", (codes.nbytes,))
        yield Entry(name, "bnb4", tuple(shape), codes, options)

    for module, scale in pool.ending_in(".SCB"):
        codes = pool.take(f"{module}.weight", scale).expect("int8", rank=2)
        order = pool.take_if_there(f"{module}.weight_format")
        if order and order.expect("uint8").array().any():
            raise order.error("is not 0: the weight is tiled for a GPU, which floatx does not read")
        yield Entry(codes.name, "bnb8", codes.shape, codes, {"scale": pool.take(scale.name)})
