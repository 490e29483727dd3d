"""Packs the weights of a model that is in memory."""

import fnmatch
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from floatx._ops.linear.product import allows_int8
from floatx._ops.quantize.verb import encoder_options, quantize
from floatx._qarray.qarray import QArray
from floatx._registry.formats import Traits, find_format

from ._saving import make_savable
from ._sites import Site, report_dense, sites

Model = TypeVar("Model", bound=nn.Module)

_KEEP = "keep"


def quantize_(
    model: Model,
    format: Any,
    *,
    overrides: Mapping[str, Any] | None = None,
    activations: str = "float32",
) -> Model:
    """Replaces a model's linear layers, embeddings and stacked experts with packed ones.

    One warning names the weights that cannot be packed, and says why. After an error, the model is
    as it was.

    Args:
        model: Any tree of modules. It is changed in place, and returned.
        format: A name from `floatx.formats()` that lists "quantize" among its verbs. FP8, FP4 and
            integers get a scale for each row, unless the format has scales of its own.
            packed_int has `quantize`'s defaults: 4 bits, and a scale for each 128 columns.
        overrides: From patterns such as "*.down_proj.weight" to a format, or to "keep". The first
            that matches the whole name of a weight, or of one that is tied to it, decides.
        activations: As in `floatx.linear`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    allows_int8(activations)
    found, default = sites(model), _encodable(format)
    overridden = _overridden(found, {} if overrides is None else overrides)
    encoded, dense, adapters = [], [], _adapters(model)
    for site in found:
        if (chosen := overridden.get(site.name, default)) is None:
            continue
        if site.name.startswith(adapters):
            dense.append((site.name, "it is an adapter's, and has to be trained or saved"))
        elif reason := site.obstacle or _misfit(site, chosen):
            dense.append((site.name, reason))
        elif not (site.uses[0].path or site.is_experts):
            raise ValueError("a lone layer cannot be replaced in place; put it in a Sequential")
        else:
            encoded.append((site, _encoded(site, chosen)))
    report_dense(dense)
    for site, q in encoded:
        site.pack(model, q, activations)
    if encoded:
        make_savable(model)
    return model


def _encodable(format: Any) -> Traits:
    traits = find_format(format)
    encoder_options(traits, {})
    return traits


def _overridden(found: list[Site], overrides: Mapping[str, Any]) -> dict[str, Traits | None]:
    if not isinstance(overrides, Mapping):
        raise TypeError(f"overrides must map patterns to formats, not be {overrides!r}")
    chosen: dict[str, Traits | None] = {}
    for pattern, format in overrides.items():
        traits = None if format == _KEEP else _encodable(format)
        names = [s.name for s in found if any(fnmatch.fnmatchcase(u.name, pattern) for u in s.uses)]
        if not names:
            example = f", such as {found[-1].name!r}" if found else ""
            raise ValueError(f"the pattern {pattern!r} matches no weight's whole name{example}")
        chosen = dict.fromkeys(names, traits) | chosen
    return chosen


def _adapters(model: nn.Module) -> tuple[str, ...]:
    """How the names of PEFT's own weights begin."""
    return tuple(
        f"{path}.{name}.".removeprefix(".")
        for path, module in model.named_modules()
        for name in getattr(module, "adapter_layer_names", ())
    )


def _misfit(site: Site, format: Traits) -> str | None:
    cols = site.parameter.shape[-2 if site.is_transposed else -1]
    if cols % format.block and format.scales != "parts":
        return f"{format.name} needs rows of a multiple of {format.block}, not {cols}"
    return None if site.parameter.numel() else "it is empty"


def _encoded(site: Site, format: Traits) -> QArray:
    weight = site.parameter.detach()
    weight = weight.mT if site.is_transposed else weight
    block = -1 if format.scales == "beside" and not format.scale_block else None
    # Some formats encode on the CPU alone.
    source = weight if weight.is_meta or "cuda" in format.encodes_on else weight.cpu()
    try:
        return quantize(source, format, block=block, threads=torch.get_num_threads()).to(
            weight.device
        )
    except (TypeError, ValueError) as error:
        raise type(error)(f"{site.name}: {error}") from None
