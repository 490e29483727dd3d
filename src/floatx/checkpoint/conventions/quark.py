"""AMD Quark. Only its config tells signed codes from unsigned, so this follows its patterns."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.safetensors import FP4
from floatx.checkpoint.files.stored import Entry, Stored

from .pool import FP4_BYTES, Pool

METHODS = ("quark",)

_QSCHEMES = {
    "fp8_e4m3": ("per_tensor", "per_channel"),
    "int8": ("per_tensor", "per_channel"),
    "fp4": ("per_group",),
    "int4": ("per_group", "per_channel"),
    "uint4": ("per_group", "per_channel"),
}
_WILDCARD = re.compile(r"[*?[]")
_MOST_PATTERN_CHARACTERS = 1 << 16
"""Each pattern is tried on each module. One that is a plain name is looked up, and not counted."""


def check(settings: Settings) -> None:
    if not settings.word("quant_method"):
        return
    export = settings.section("export")
    export.allow("weight_format", "real_quantized")
    export.allow("pack_method", "reorder", "order")
    if re.search("rotat|quarot", str(settings.values.get("algo_config")), re.IGNORECASE):
        raise settings.error("algo_config", "and floatx cannot undo the rotation of weights")
    classes, layers = (settings.section(f"{key}_quant_config") for key in ("layer_type", "layer"))
    if classes.values.keys() - {"Linear"}:
        raise settings.error("layer_type_quant_config", "but a file has no classes of layers")
    if sum(map(len, filter(_WILDCARD.search, layers.values))) > _MOST_PATTERN_CHARACTERS:
        raise settings.error(
            "layer_quant_config", f"past the limit of {_MOST_PATTERN_CHARACTERS} characters"
        )
    for layer in (settings.section("global_quant_config"), *classes.sections(), *layers.sections()):
        if scheme := layer.section("weight"):
            _check_scheme(scheme)


def _check_scheme(scheme: Settings) -> None:
    for key in ("dtype", "qscheme"):
        if not scheme.word(key):
            raise scheme.error(key, "where a string is expected")
    scheme.allow("dtype", *_QSCHEMES)
    scheme.allow("qscheme", *_QSCHEMES[scheme.word("dtype")])
    axes = {"per_channel": (0,), "per_group": (-1, 1)}.get(scheme.word("qscheme"))
    if axes and scheme.integer("ch_axis") not in (None, *axes):
        raise scheme.error("ch_axis", f"where {axes[0]} is expected")
    scheme.require_understood()


def claim(pool: Pool) -> Iterator[Entry]:
    if pool.method not in METHODS:
        return
    layers = pool.settings.section("layer_quant_config")
    order = {key: i for i, key in enumerate(layers.values)}
    patterns = list(filter(_WILDCARD.search, order))
    general = pool.settings.section("global_quant_config")
    linear = pool.settings.section("layer_type_quant_config").section("Linear") or general
    for module, scale in pool.ending_in(".weight_scale"):
        keys = [key for key in patterns if fnmatchcase(module, key)]
        if keys := keys + [module] * (module in order):
            layer = layers.section(min(keys, key=order.__getitem__))
        else:
            layer = general if "embed" in module else linear
        if not (scheme := layer.section("weight")):
            raise scale.error("belongs to a module for which the config has no scheme")
        yield _weight(pool.take(f"{module}.weight", scale), pool.take(scale.name), scheme, pool)


def _weight(codes: Stored, scale: Stored, scheme: Settings, pool: Pool) -> Entry:
    dtype, name = scheme.word("dtype"), codes.name
    if dtype == "fp8_e4m3":
        return pool.scaled(name, codes.expect("float8_e4m3fn"), "float8_e4m3fn", scale)
    if dtype == "fp4":
        exponents = scale.expect("uint8", "float8_e8m0fnu")
        return pool.scaled(name, codes.expect(*FP4_BYTES), FP4, exponents)
    zeros = pool.take(f"{name}_zero_point", codes)
    if dtype == "int8":
        return pool.scaled(name, codes.expect(dtype), dtype, scale, zero_point=zeros.expect(dtype))

    n_streams, n_words = codes.expect("int32", rank=2).shape
    export = pool.settings.section("export")
    if not (packing := export.word("pack_method")):
        raise export.error("pack_method", "and nothing else shows the order of the nibbles")
    options = {"signed": dtype == "int4", "interleaved": packing == "reorder"}
    if scheme.word("qscheme") == "per_group":  # transposed, as AWQ is
        size = scheme.integer("group_size")
        parts = {"scale": scale, "zeros": zeros, "group_size": n_streams if size == -1 else size}
        return Entry(name, "awq", (8 * n_words, n_streams), codes, parts | options)
    scale, zeros = (part.viewed(shape=(*part.shape, 1)) for part in (scale, zeros))
    parts = {"scale": scale, "zeros": zeros, "bits": 4, "group_size": 8 * n_words}
    return Entry(name, "packed_int", (n_streams, 8 * n_words), codes, parts | options)
