"""Where a model's weights are, and how a packed layer takes the place of a dense one."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from floatx._qarray.qarray import QArray

from . import _experts
from ._layers import Embedding, EmbeddingBag, Linear, ScaledEmbedding
from ._packed import Packed
from ._products import DTYPES

_MOST_NAMED = 4


class Use(NamedTuple):
    path: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}".removeprefix(".")

    @property
    def is_transposed(self) -> bool:
        """Whether the module holds `[inputs, outputs]`."""
        module = self.module
        return module.is_transposed if _experts.is_experts(module) else is_conv1d(module)

    @property
    def obstacle(self) -> str | None:
        module, kind = self.module, type(self.module)
        if _experts.is_experts(module):
            return None if self.attribute in _experts.ROLES else "it is no expert's matrix"
        is_known = kind in (nn.Linear, nn.Embedding, nn.EmbeddingBag)
        if self.attribute != "weight" or not (is_known or is_conv1d(module) or _is_scaled(module)):
            return f"floatx has no packed {kind.__name__}"
        if getattr(module, "max_norm", None) is not None:
            return "max_norm rewrites the table"
        hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
        if any(getattr(module, name) for name in hooks) or "forward" in vars(module):
            return "the layer has hooks, which would be lost"
        return None


class Site(NamedTuple):
    """A parameter of two axes or more, with all the modules that share it."""

    parameter: nn.Parameter
    uses: list[Use]

    @property
    def name(self) -> str:
        return self.uses[0].name

    @property
    def is_transposed(self) -> bool:
        return self.uses[0].is_transposed

    @property
    def is_experts(self) -> bool:
        return _experts.is_experts(self.uses[0].module)

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be packed."""
        if self.parameter.dtype not in DTYPES:
            return f"it is {self.parameter.dtype}"
        if len({use.is_transposed for use in self.uses}) > 1:
            return "it is shared with a layer that holds it transposed"
        return next(filter(None, (use.obstacle for use in self.uses)), None)

    def pack(self, model: nn.Module, q: QArray, activations: str) -> None:
        """`q` is `[..., outputs, inputs]`, whichever way the parameter lies."""
        if self.is_experts:
            projection = _experts.Projection(q, False, activations, self.parameter.dtype)
            self.pack_experts({self.uses[0].attribute: projection})
            return
        packed, layers = Packed(q, self.parameter.dtype), dict[nn.Module, nn.Module]()
        for use in self.uses:
            if use.module not in layers:
                layers[use.module] = _layer(use.module, packed, activations)
            model.set_submodule(use.path, layers[use.module].train(use.module.training))

    def pack_experts(self, projections: Mapping[str, _experts.Projection]) -> None:
        for module, role in {(use.module, use.attribute) for use in self.uses}:
            _experts.pack(module, role, projections)


def sites(model: nn.Module) -> list[Site]:
    found: dict[int, Site] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter.ndim > 1 and "bias" not in attribute:
                site = found.setdefault(id(parameter), Site(parameter, []))
                site.uses.append(Use(path, module, attribute))
    return list(found.values())


def report_dense(reasons: Iterable[tuple[str, str]]) -> None:
    """Warns the caller's caller, once, of the weights of those names."""
    names = defaultdict(list)
    for name, reason in reasons:
        names[reason].append(name)
    lines = [
        f"{', '.join(group[:_MOST_NAMED])}"
        f"{f' and {len(group) - _MOST_NAMED} more' if len(group) > _MOST_NAMED else ''}: {reason}"
        for reason, group in names.items()
    ]
    if lines:
        warnings.warn("\n  ".join(["these weights are left dense:", *lines]), stacklevel=3)


def is_conv1d(module: nn.Module) -> bool:
    return _transformers_class(module) == "Conv1D"


def _is_scaled(module: nn.Module) -> bool:
    return _transformers_class(module).endswith("ScaledWordEmbedding")


def _transformers_class(module: nn.Module) -> str:
    """By name, so that a model of plain PyTorch needs no transformers."""
    return type(module).__name__ if type(module).__module__.startswith("transformers.") else ""


def _layer(dense: nn.Module, packed: Any, activations: str) -> nn.Module:
    if isinstance(dense, nn.EmbeddingBag):
        options = {key: getattr(dense, key) for key in ("mode", "include_last_offset")}
        return EmbeddingBag(packed, padding_idx=dense.padding_idx, **options)
    if not isinstance(dense, nn.Embedding):
        return Linear(packed, dense.bias, activations=activations)
    if not _is_scaled(dense):
        return Embedding(packed, padding_idx=dense.padding_idx)
    layer = ScaledEmbedding(packed, padding_idx=dense.padding_idx)
    if isinstance(dense.embed_scale, Tensor):
        layer.register_buffer("embed_scale", dense.embed_scale, persistent=False)
    else:
        layer.embed_scale = dense.embed_scale
    return layer
