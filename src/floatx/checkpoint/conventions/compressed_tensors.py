"""compressed-tensors, which llm-compressor writes. Its FP8 and MXFP8 modules are left to fp8.py."""

from collections.abc import Iterator

from floatx._qarray.arrangements import n_words
from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry, Stored, is_shape

from .pool import CODE_FLOATS, FP4, Pool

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
        del pool.tensors[codes.name]
        name = f"{module}.weight"
        scale = pool.take(f"{name}_scale", codes)
        if codes.expect("uint8", "int32").dtype == "int32":
            yield _packed_integers(pool, name, codes, scale)
        elif scale.dtype == "float8_e4m3fn":
            divisor = pool.take(f"{name}_global_scale", codes)
            yield pool.scaled(name, codes, FP4, scale, global_scale=divisor, global_divide=True)
        else:
            yield pool.scaled(name, codes, FP4, scale)

    for name, scale in pool.ending_in("_scale"):
        codes = pool.tensors.get(name, scale)
        is_int8 = codes.dtype == "int8" and (pool.method in METHODS or bool(pool.weight_schemes))
        has_zero_point = codes.dtype in CODE_FLOATS and f"{name}_zero_point" in pool.tensors
        if name.endswith(".weight") and (is_int8 or has_zero_point):
            del pool.tensors[name], pool.tensors[scale.name]
            zero_point = _zero_point(pool, name, codes)
            yield pool.scaled(name, codes, codes.dtype, scale, zero_point=zero_point)


def _zero_point(pool: Pool, name: str, codes: Stored) -> Stored | None:
    integers = [scheme for scheme in pool.weight_schemes if scheme.word("type") != "float"]
    if integers and all(scheme.values.get("symmetric") is False for scheme in integers):
        return pool.take(f"{name}_zero_point", codes)
    return pool.take_if_there(f"{name}_zero_point")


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
    options = {
        "bits": widths.pop(),
        "scale": scale.expect(scale.dtype, rank=2),
        "zeros": _zero_point(pool, name, codes),
        "groups": pool.take_if_there(f"{name}_g_idx"),
        "group_size": pool.group_size(shape, scale.shape[1], scale),
    }
    return Entry(name, "packed_int", shape, codes, options)
