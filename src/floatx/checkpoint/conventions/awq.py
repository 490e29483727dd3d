"""AWQ's GEMM layout. It has GPTQ's names, but packs its codes along the outputs."""

from collections import defaultdict
from collections.abc import Iterator

from floatx.checkpoint.files.config import Settings
from floatx.checkpoint.files.stored import Entry, Stored, brief

from .pool import Pool

METHODS = ("awq",)


def check(settings: Settings) -> None:
    if settings.word("quant_method") or "zero_point" in settings.values:
        for key in ("version", "format", "checkpoint_format"):
            settings.allow(key, "gemm")
        for key in ("bits", "w_bit"):
            if settings.integer(key) not in (None, 4):
                raise settings.error(key, "but floatx reads AWQ of 4 bits only")
        if settings.values.get("zero_point") is False:
            raise settings.error("zero_point", "but floatx reads AWQ with zero points only")


def claim(pool: Pool) -> Iterator[Entry]:
    entries = {}
    for module, codes in pool.ending_in(".qweight"):
        scale = pool.tensors.get(f"{module}.scales")
        fits = scale and scale.shape[1:] == tuple(8 * n_words for n_words in codes.shape[1:])
        if pool.method in METHODS or (not pool.method and fits):
            entries[f"{module}.weight"] = weight(module, pool)
    if entries:
        _divide_columns(entries, pool)
    yield from entries.values()


def weight(module: str, pool: Pool) -> Entry:
    codes = pool.take(f"{module}.qweight").expect("int32", rank=2)
    scale = pool.take(f"{module}.scales", codes)
    zeros = pool.take(f"{module}.qzeros", codes).expect("int32", rank=2)
    shape = (8 * codes.shape[1], codes.shape[0])
    group_size = pool.group_size(shape, zeros.shape[0], scale)
    options = {"scale": scale, "zeros": zeros, "group_size": group_size}
    return Entry(f"{module}.weight", "awq", shape, codes, options)


def _divide_columns(entries: dict[str, Entry], pool: Pool) -> None:
    """An MLP without a gate divides its activation's output by a vector such as `act.scales`. The
    dense model has no such step, so it goes into the layer that follows."""
    layers = defaultdict(list)
    both: list[Entry | Stored] = [*entries.values(), *pool.tensors.values()]
    for layer in both:
        if layer.name.endswith(".weight") and len(layer.shape) == 2:
            layers[_grandparent(layer.name), layer.shape[1:]].append(layer.name)
    for _, vector in pool.ending_in(".scales"):
        if len(vector.shape) == 1:
            following = layers.pop((_grandparent(vector.name), vector.shape), [])
            if len(following) != 1 or (name := following[0]) not in entries:
                raise vector.error(
                    f"divides the {vector.shape[0]} inputs of the AWQ layer that follows it, but "
                    f"its neighbours with as many are {brief(following)}"
                )
            divisors = pool.take(vector.name)
            entries[name] = entries[name].with_options(column_scale=divisors, column_divide=True)


def _grandparent(name: str) -> tuple[str, ...]:
    return tuple(name.rsplit(".", 2)[:-2])
