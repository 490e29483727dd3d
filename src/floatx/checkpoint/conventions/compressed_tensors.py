"""compressed-tensors, which llm-compressor writes. Its FP8 and MXFP8 modules are left to fp8.py."""

from collections.abc import Iterator

import numpy as np

from floatx._base.arrays import Array
from floatx._qarray.arrangements import n_words
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.safetensors import FP4
from floatx.checkpoint.files.stored import Derived, Entry, Stored, is_shape

from .pool import CODE_FLOATS, FP4_BYTES, Pool

METHODS = ("compressed-tensors", "compressed_tensors")

_FORMATS = (
    *(f"{kind}-quantized" for kind in ("float", "naive", "int", "pack", "mxfp8")),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision", "dense"),
)


def check(settings: Settings) -> None:
    if not settings.section("config_groups") and not settings.word("quant_method"):
        return
    for scheme in (settings, *settings.section("config_groups").sections()):
        scheme.allow("format", *_FORMATS)
    settings.section("sparsity_config").allow("format", "dense")
    if settings.section("transform_config"):
        raise settings.error("transform_config", "and floatx cannot undo the rotation of weights")


def claim(pool: Pool) -> Iterator[Entry]:
    for module, codes in pool.ending_in(".weight_packed"):
        name, codes = f"{module}.weight", pool.take(codes.name)
        scale = pool.take(f"{name}_scale", codes)
        if codes.expect(*FP4_BYTES, "int32").dtype == "int32":
            yield _packed_integers(pool, name, codes, scale)
        elif scale.dtype == "float8_e4m3fn":
            divisor = pool.take(f"{name}_global_scale", codes)
            yield pool.scaled(name, codes, FP4, scale, global_scale=divisor, global_divide=True)
        else:
            yield pool.scaled(name, codes, FP4, scale)

    if pool.method not in METHODS and not pool.weight_schemes:
        return
    for name, scale in pool.ending_in("_scale"):
        codes = pool.tensors.get(name, scale)
        has_zero_point = codes.dtype in CODE_FLOATS and f"{name}_zero_point" in pool.tensors
        if name.endswith(".weight") and (codes.dtype == "int8" or has_zero_point):
            codes, scale = pool.take(name, scale), pool.take(scale.name)
            zero_point = _zero_point(pool, name, codes)
            yield pool.scaled(name, codes, codes.dtype, scale, zero_point=zero_point)


def _zero_point(pool: Pool, name: str, codes: Stored) -> Stored | None:
    schemes = pool.weight_schemes
    integers = [scheme for scheme in schemes if scheme.word("type") != "float"]
    if integers and not any(scheme.flag("symmetric", True) for scheme in integers):
        return pool.take(f"{name}_zero_point", codes)
    zero_point = pool.take_if_there(f"{name}_zero_point")
    # Older versions saved one regardless.
    is_symmetric = schemes and all(scheme.flag("symmetric", True) for scheme in schemes)
    if zero_point and is_symmetric and zero_point.array().any():
        raise zero_point.error("is not all zeros, though the config says symmetric")
    return zero_point


def _packed_integers(pool: Pool, name: str, codes: Stored, scale: Stored) -> Entry:
    sizes = pool.take(f"{name}_shape", codes).expect("int64", "int32")
    if sizes.shape != (2,) or not is_shape(shape := tuple(sizes.array().tolist())):
        raise sizes.error("does not hold the two sizes of a matrix")
    n_stored = codes.expect("int32", rank=2).shape[1]
    widths = {bits for bits in range(1, 9) if n_words(shape[1], bits) == n_stored}
    if declared := {scheme.integer("num_bits") for scheme in pool.weight_schemes} - {None}:
        widths = {bits for bits in widths if bits in declared}
    if len(widths) != 1:
        raise codes.error(f"has shape {codes.shape}, which fits no one num_bits for {shape}")
    bits, n_groups = widths.pop(), scale.expect(scale.dtype, rank=2).shape[1]
    zeros, groups = _zero_point(pool, name, codes), pool.take_if_there(f"{name}_g_idx")
    orders = {str(scheme.values.get("actorder")).lower() for scheme in pool.weight_schemes}
    if not groups and n_groups > 1 and orders and orders <= {"group", "dynamic", "true"}:
        raise codes.error("has no weight_g_idx, though the config's actorder needs one")
    is_unpacked = zeros and zeros.dtype == "int8" and zeros.shape == scale.shape
    options = {
        "bits": bits,
        "scale": scale,
        "zeros": Derived(_packed_down, (zeros, bits)) if is_unpacked else zeros,
        "groups": groups,
        "group_size": pool.group_size(shape, n_groups, scale),
    }
    return Entry(name, "packed_int", shape, codes, options)


def _packed_down(zero_points: Array, bits: int) -> Array:
    """Until 2025 zero points were signed bytes. This offsets and packs them as the codes are."""
    rows, n_groups = zero_points.shape
    fields = zero_points.T.astype(np.int16, order="C") + (1 << bits - 1)
    if (fields >> bits).any():
        raise ValueError(f"weight_zero_point has a value that does not fit {bits} bits")
    spread = np.unpackbits(fields.astype(np.uint8)[..., None], -1, bits, "little")
    streams = np.pad(spread.reshape(n_groups, rows * bits), ((0, 0), (0, -rows * bits % 32)))
    return np.packbits(streams, -1, "little").view(np.int32).T
