"""The format of each tensor of a safetensors checkpoint.

Loaders look for scales in some kinds of layer only. So a matrix is encoded if its name is one that
those have, and otherwise reported.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from floatx._base.dtypes import OUTPUTS
from floatx.checkpoint.convert.tensors import Copied, OutputTensor, dense, in_dtype
from floatx.checkpoint.files.config import converted
from floatx.checkpoint.views import Lazy

from . import mlx, servers
from .folder_formats import MLX, TARGETS, Common, library_of
from .layers import CONV1D_MODELS, LINEAR, USUALLY_DENSE, VOCABULARY
from .request import KEEP, Choices, Request, is_matrix
from .turning import upright

FORMATS = tuple(TARGETS)


def choose(request: Request, source_config: dict[str, Any] | None) -> Choices:
    choices, config = Choices(request), source_config or {}
    if source_config is not None:
        choices.config = converted(config, choices.dtype)
    is_for_mlx = library_of(request.formats) == MLX
    stated = [config.get(key) for key in ("dtype", "torch_dtype")]
    dtype = choices.dtype or ("float16" if "float16" in stated else "bfloat16")
    # Where the config is silent, loaders go by the tensors.
    hints = [choices.dtype, *stated, *(e.format for e in request.entries if is_matrix(e))]
    model_dtype = next((hint for hint in hints if isinstance(hint, str) and hint in OUTPUTS), dtype)

    entries, is_turned = request.entries, config.get("model_type") in CONV1D_MODELS
    if is_for_mlx and config.get("model_type") == mlx.GPT2:
        entries, is_turned = [upright(entry) for entry in entries], False
    chosen = [(entry, _format(entry, is_turned, is_for_mlx, choices)) for entry in entries]
    if is_for_mlx:
        chosen = mlx.arranged(chosen, config, model_dtype, choices)
    encoded = defaultdict(list)
    for entry, format in chosen:
        if format in FORMATS:
            encoded[format].append(entry)
    common = Common(dict(encoded), model_dtype)

    def output(entry: Lazy, format: str | None) -> OutputTensor:
        if format in FORMATS:
            return TARGETS[format].output(entry, format, common)
        if format and format in OUTPUTS:
            return in_dtype(entry, format)
        return (
            Copied(entry, entry.format)
            if format and not entry.is_quantised
            else dense(entry, dtype)
        )

    choices.outputs = [output(entry, format) for entry, format in chosen]
    if encoded:
        (mlx.describe if is_for_mlx else servers.describe)(choices, common)
        choices.notes += _smaller_groups(common)
    return choices


def _format(entry: Lazy, is_turned: bool, is_for_mlx: bool, choices: Choices) -> str | None:
    """None stands for the rule of a dense model. `is_turned` is of the model's linear layers."""
    name, request = entry.name, choices.request
    overridden = request.overridden.get(name)
    if overridden is None and request.to in OUTPUTS:
        return None
    is_wanted = overridden or (is_for_mlx and VOCABULARY.search(name))
    if not is_matrix(entry) or (USUALLY_DENSE.search(name) and not is_wanted):
        return KEEP
    if (format := overridden or request.to) not in TARGETS:
        return format
    if len(entry.shape) > 2 or not name.endswith(".weight"):
        fault = "it is not the weight of one linear layer"
    elif is_turned and not is_wanted:
        fault = "transformers holds it in a Conv1D layer, which it loads only dense; try GGUF"
    elif not (is_wanted or LINEAR.search(name)):
        fault = "floatx does not know it for a linear layer"
    elif entry.shape[1] % (multiple := TARGETS[format].row_multiple):
        fault = f"it needs rows of a multiple of {multiple}, not {entry.shape[1]}"
    else:
        return format
    choices.fallbacks[name] = f"is dense: {fault}"
    return KEEP


def _smaller_groups(common: Common) -> Iterator[str]:
    for format, size in common.group_sizes.items():
        if size < (usual := TARGETS[format].group_size):
            odd = next(
                matrix for matrix in common.matrices[format] if matrix.shape[-1] % (2 * size)
            )
            yield (
                f"{format} has groups of {size} in place of {usual}, as loaders need whole groups "
                f"and {odd.name} has rows of {odd.shape[-1]}"
            )
