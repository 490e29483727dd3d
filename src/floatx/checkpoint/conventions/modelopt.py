"""NVIDIA ModelOpt. Its FP8 and MXFP8 modules are left to fp8.py."""

from collections.abc import Iterator

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.safetensors import FP4
from floatx.checkpoint.files.stored import Entry, Stored

from .pool import CODE_FLOATS, FP4_BYTES, SQUARE_BLOCKS, Pool
from .tiles import require_row_major, tiled

METHODS = ("modelopt", "modelopt_fp4")

_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", *SQUARE_BLOCKS, "mxfp8"),
    *("nvfp4", "w4a16_nvfp4", "mixed_precision"),
)
_LAYOUT = "checkpoint_weight_scale_layout"


def check(settings: Settings) -> None:
    for scheme in (settings, *settings.section("quantized_layers").sections()):
        scheme.allow("quant_algo", *_ALGORITHMS)
    settings.allow(_LAYOUT, "linear", "swizzled")
    _is_high_first(settings)


def claim(pool: Pool) -> Iterator[Entry]:
    yield from _nvfp4(pool)
    if pool.method in ("", *METHODS):
        for name, scale in pool.ending_in("_weight_scale"):
            codes = pool.tensors.get(name)
            if codes and codes.dtype in (*CODE_FLOATS, *FP4_BYTES):
                yield _fused_experts(pool.take(name), pool.take(scale.name), pool)
    if pool.method not in METHODS:
        return

    for name, scale in pool.ending_in("_scale"):
        codes = pool.tensors.get(name, scale)
        # The grid of FP8_PB_WO may have an axis of 1 after each of its own.
        if codes.dtype in CODE_FLOATS and len(codes.shape) == 2 and scale.shape[1::2] == (1, 1):
            grid = pool.take(scale.name).viewed(shape=scale.shape[::2])
            yield pool.scaled(name, pool.take(name, scale), codes.dtype, grid)
    pool.drop(*(offset.name for _, offset in pool.ending_in(".k_proj.k_bias", ".v_proj.v_bias")))


def _is_high_first(settings: Settings) -> bool:
    return settings.flag("swap_weight_nibbles", settings.flag("checkpoint_uses_packed_qkv"))


def _nvfp4(pool: Pool) -> Iterator[Entry]:
    is_tiled, modules = pool.settings.word(_LAYOUT) == "swizzled", []
    for module, factor in pool.ending_in(".weight_scale_2"):
        codes = pool.take(f"{module}.weight", factor).expect(*FP4_BYTES)
        scale = pool.take(f"{module}.weight_scale", codes).expect("float8_e4m3fn")
        modules.append((codes, scale, pool.take(factor.name)))
    require_row_major([] if is_tiled else [scale for _, scale, _ in modules], pool)
    pool.has_tiles |= is_tiled

    for codes, scale, factor in modules:
        entry = (
            tiled(codes, "nvfp4", scale) if is_tiled else pool.scaled(codes.name, codes, FP4, scale)
        )
        entry = entry.with_options(global_scale=factor)
        yield entry.with_options(swap_pairs=True) if _is_high_first(pool.settings) else entry


def _fused_experts(codes: Stored, scale: Stored, pool: Pool) -> Entry:
    """They have no `.weight`, and keep their order of axes: mostly experts, inputs, outputs."""
    name, (n_experts, rows, cols) = codes.name, codes.expect(codes.dtype, rank=3).shape
    pool.drop(f"{name}_input_scale")
    if codes.dtype in CODE_FLOATS:
        if len(scale.shape) == 2 and scale.shape[1] != 1:  # one for each channel
            if rows == cols or scale.shape not in ((n_experts, rows), (n_experts, cols)):
                raise scale.error(
                    f"has shape {scale.shape}, which fits no one axis of {codes.shape}"
                )
            along = (rows, 1) if scale.shape[1] == rows else (1, cols)
            scale = scale.viewed(shape=(n_experts, *along))
        return pool.scaled(name, codes, codes.dtype, scale)

    factor = pool.take(f"{name}_weight_scale_2", codes)
    if pool.has_tiles or _is_high_first(pool.settings):
        raise codes.error("is a stack of experts, which floatx does not read swizzled or swapped")
    if scale.expect("float8_e4m3fn", rank=3).shape[2] != cols:  # packed along the last axis
        return pool.scaled(name, codes, FP4, scale, global_scale=factor)
    options = {"scale": scale, "global_scale": factor}
    return Entry(
        name, "nvfp4_transposed", (n_experts, 2 * rows, cols), codes.expect("uint8"), options
    )
