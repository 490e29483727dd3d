"""The type of each tensor of a GGUF file."""

import re
from collections.abc import Iterator, Mapping

from floatx._base.dtypes import OUTPUTS
from floatx._registry.formats import BY_GGUF_TYPE, find_format
from floatx.checkpoint.conventions.gguf import companions
from floatx.checkpoint.convert import mixes
from floatx.checkpoint.convert.encoded import GgufBlocks
from floatx.checkpoint.convert.estimates import Estimator
from floatx.checkpoint.convert.tensors import Copied, OutputTensor, dense, in_dtype
from floatx.checkpoint.files.gguf import joined, relabelled
from floatx.checkpoint.files.imatrix import Imatrix
from floatx.checkpoint.files.llama_cpp import NAME_BYTES, RANK, TYPES
from floatx.checkpoint.files.stored import brief
from floatx.checkpoint.models import GgufModel
from floatx.checkpoint.views import Lazy, is_bare

from .request import KEEP, Choices, Request, is_matrix

FORMATS = [f.name for f in BY_GGUF_TYPE.values() if f.encodes_on]

# Routers, and matrices that are small, or that llama.cpp uses other than in a product.
_KEPT = re.compile(
    r"norm|gate_inp|router|position_embd|pos_embd|patch_embd|patch_merger|token_types|conv|rel_"
    r"|altup|laurel|engram_gate|per_layer_model_proj|indexer\.|mudd_|_clip\.|_res_query|\.loop_"
    r"|hc_|stream_embd|ffn_exp_embd|time_mix_(first|lerp|decay|[wvag]\d)"
)
_SMALL_BLOCKS = ("iq4_nl", "q5_0", "q5_1", "q8_0")


def choose(
    request: Request, model: GgufModel, imatrix: Imatrix | None, calibrates: bool
) -> Choices:
    choices = Choices(request, imatrix=imatrix and imatrix.file, dropped=[*model.dropped])
    if imatrix and model.entries.keys().isdisjoint(imatrix.weights):
        raise ValueError(f"{imatrix.file.path} names none of the model's tensors")
    mix, matrices = request.mix, [name for name, e in model.entries.items() if _is_weight(e)]
    is_informed = calibrates or imatrix is not None
    mixed = mixes.types(mix, model, matrices, is_informed) if mix else {}
    estimator = Estimator(model, imatrix)
    for entry in model.entries.values():
        if model.stored:  # whose scales may be copied unread
            entry.require_sound()
        format = _fitted(entry, _wanted(entry, request, model, mixed), model, choices)
        choices.outputs.append(_output(entry, format, model, imatrix, estimator, choices))
    copied = {output.source.name for output in choices.outputs if isinstance(output, Copied)}
    kept = [model.stored[n] for n, weight in companions(model.stored).items() if weight in copied]
    choices.outputs += [Copied(entry, entry.format) for entry in kept]
    is_copy = all(isinstance(output, Copied) for output in choices.outputs)
    if is_copy and request.to in OUTPUTS and any(e.is_quantised for e in model.entries.values()):
        choices.metadata = joined(model.fields)
    else:
        choices.metadata = relabelled(model.fields, request.name)
    if imatrix and is_copy:
        choices.warnings.append("every tensor has its type already, so the importance is not used")
    elif imatrix:
        choices.metadata |= imatrix.fields
    elif (
        mix
        and not is_informed
        and mix.needs_importance({output.format for output in choices.outputs})
    ):
        choices.warnings.append(f"{mix.name} gives a poor model without an importance matrix")
    choices.notes += [*choices.warnings, *model.notes, *_notes(choices.outputs)]
    return choices


def _notes(outputs: list[OutputTensor]) -> Iterator[str]:
    theirs = {f.name for number, f in BY_GGUF_TYPE.items() if number not in TYPES}
    if used := sorted(theirs & {output.format for output in outputs}):
        yield f"mainline llama.cpp cannot load {' or '.join(used)}; ik_llama.cpp can"
    for entry in (output.source for output in outputs):
        if len(entry.name.encode()) > NAME_BYTES or len(entry.shape) > RANK:
            yield (
                f"like the source, this file is not for llama.cpp, which takes names of up to "
                f"{NAME_BYTES} bytes and up to {RANK} axes: "
                f"it has {brief(entry.name)} of shape {entry.shape}"
            )
            return


def _is_weight(entry: Lazy) -> bool:
    return is_matrix(entry) and entry.name.endswith(".weight") and not _KEPT.search(entry.name)


def _wanted(entry: Lazy, request: Request, model: GgufModel, mixed: Mapping[str, str]) -> str:
    """The one place where a tensor's type is chosen, by its GGUF name."""
    if entry.name in request.overridden:
        return request.overridden[entry.name]
    if not _is_weight(entry):
        if not model.stored:
            return "float32"  # in which llama.cpp computes with these
        if request.to not in OUTPUTS:
            return KEEP
    if request.to in OUTPUTS:
        return dense(entry, request.to).format if model.stored else request.to
    if mixed:
        return mixed[entry.name]
    # The output layer suffers most from few bits, and embeddings have no importance to go by.
    head = "output.weight" if "output.weight" in model.entries else "token_embd.weight"
    least = "q6_k" if entry.name == head else "q4_k" if "token_embd" in entry.name else request.to
    return least if find_format(request.to).bits < int(find_format(least).bits) else request.to


def _fitted(entry: Lazy, format: str, model: GgufModel, choices: Choices) -> str:
    """What the rows allow: the smallest type of 32 values that has more bits, or the one that the
    tensor has. float16 stands for one that GGUF lacks. A mix falls back as llama-quantize does."""
    own = entry.format if _can_copy(entry, model) else "float16"
    if format == KEEP:
        return own
    if format not in FORMATS or not entry.shape[-1] % (block := find_format(format).block):
        return format
    wider = (name for name in _SMALL_BLOCKS if find_format(name).bits > find_format(format).bits)
    fallback = own if entry.shape[-1] % 32 else next(wider)
    if choices.request.mix:
        fallback = "float16" if entry.shape[-1] % 32 else mixes.FALLBACKS.get(format, fallback)
    choices.fallbacks[entry.name] = (
        f"is {fallback}: {format} needs rows of a multiple of {block}, not {entry.shape[-1]}"
    )
    return fallback


def _can_copy(entry: Lazy, model: GgufModel) -> bool:
    return bool(model.stored) or is_bare(entry)


def _output(
    entry: Lazy,
    format: str,
    model: GgufModel,
    imatrix: Imatrix | None,
    estimator: Estimator,
    choices: Choices,
) -> OutputTensor:
    if format == entry.format and _can_copy(entry, model):
        return Copied(entry, format)
    if format in OUTPUTS:
        return in_dtype(entry, format)
    if format == "q8_0" and not choices.request.mix:  # the bytes of llama.cpp's converter
        return GgufBlocks(entry, format, None)
    if imatrix and (importance := imatrix.weights.get(entry.name)):
        importance.check(entry.shape)
        return GgufBlocks(entry, format, importance)
    if imatrix:
        choices.fallbacks.setdefault(entry.name, "is not in the importance matrix")
    return GgufBlocks(entry, format, estimator.of(entry))
