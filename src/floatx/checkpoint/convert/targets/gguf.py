"""The type of each tensor of a GGUF file."""

import re
from collections.abc import Iterator, Mapping

from floatx._base.dtypes import OUTPUTS
from floatx._registry.formats import BY_GGUF_TYPE, find_format
from floatx.checkpoint.conventions.gguf import companions, with_scales
from floatx.checkpoint.convert.encoded import GgufBlocks
from floatx.checkpoint.convert.tensors import Copied, OutputTensor, dense, in_dtype
from floatx.checkpoint.files.imatrix import Imatrix
from floatx.checkpoint.files.stored import Entry, brief

from .request import KEEP, Choices, Request, is_matrix

FORMATS = [f.name for f in BY_GGUF_TYPE.values() if f.encodes_on]

# Routers, and matrices that are small, or that llama.cpp uses other than in a product.
_KEPT = re.compile(
    r"norm|gate_inp|router|position_embd|pos_embd|patch_embd|patch_merger|token_types|conv|rel_"
    r"|altup|laurel|engram_gate|per_layer_model_proj|indexer\.|mudd_|_clip\.|_res_query|\.loop_"
    r"|hc_|stream_embd|ffn_exp_embd|time_mix_(first|lerp|decay|[wvag]\d)"
)
_SMALL_BLOCKS = ("iq4_nl", "q5_0", "q5_1", "q8_0")
_LOADABLE_NAME_BYTES, _LOADABLE_RANK = 63, 4
_FIRST_OF_IK_LLAMA = 133


def choose(request: Request, stored: Mapping[str, Entry], imatrix: Imatrix | None) -> Choices:
    """Tensors keep their `stored` shapes, as the metadata that gives any others is kept."""
    choices = Choices(request, imatrix=imatrix and imatrix.file)
    names = {entry.name for entry in request.entries}
    if imatrix and names.isdisjoint(imatrix.weights):
        raise ValueError(f"{imatrix.file.path} names none of the model's tensors")
    head = "output.weight" if "output.weight" in names else "token_embd.weight"
    for entry in with_scales(stored).values():
        entry.require_sound()
        if entry.name in request.overridden:
            output = _output(entry, request.overridden[entry.name], imatrix, choices)
        elif request.to in OUTPUTS:
            output = dense(entry, request.to)
        else:
            output = _output(entry, _default(entry, request.to, head), imatrix, choices)
        choices.outputs.append(output)
    copied = {output.source.name for output in choices.outputs if isinstance(output, Copied)}
    kept = [stored[name] for name, weight in companions(stored).items() if weight in copied]
    choices.outputs += [Copied(entry, entry.format) for entry in kept]
    choices.notes += _notes(choices.outputs)
    return choices


def _notes(outputs: list[OutputTensor]) -> Iterator[str]:
    theirs = {f.name for number, f in BY_GGUF_TYPE.items() if number >= _FIRST_OF_IK_LLAMA}
    if used := sorted(theirs & {output.format for output in outputs}):
        yield f"mainline llama.cpp cannot load {' or '.join(used)}; ik_llama.cpp can"
    for entry in (output.source for output in outputs):
        if len(entry.name.encode()) > _LOADABLE_NAME_BYTES or len(entry.shape) > _LOADABLE_RANK:
            yield (
                f"like the source, this file is not for llama.cpp, which takes names of up to "
                f"{_LOADABLE_NAME_BYTES} bytes and up to {_LOADABLE_RANK} axes: "
                f"it has {brief(entry.name)} of shape {entry.shape}"
            )
            return


def _default(entry: Entry, to: str, head: str) -> str:
    """The output layer suffers most from few bits, and embeddings have no importance to go by."""
    if not is_matrix(entry) or not entry.name.endswith(".weight") or _KEPT.search(entry.name):
        return KEEP
    least = "q6_k" if entry.name == head else "q4_k" if "token_embd" in entry.name else to
    return least if find_format(to).bits < int(find_format(least).bits) else to


def _output(entry: Entry, format: str, imatrix: Imatrix | None, choices: Choices) -> OutputTensor:
    if format in FORMATS and entry.shape[-1] % (block := find_format(format).block):
        asked, format = format, _fallback(entry, format)
        choices.fallbacks[entry.name] = (
            f"is {format}: {asked} needs rows of a multiple of {block}, not {entry.shape[-1]}"
        )
    if format in (KEEP, entry.format):
        return Copied(entry, entry.format)
    if format in OUTPUTS:
        return in_dtype(entry, format)
    importance = imatrix.weights.get(entry.name) if imatrix and format != "q8_0" else None
    if importance:
        importance.check(entry.shape)
    elif imatrix and format != "q8_0":
        choices.fallbacks.setdefault(entry.name, "is not in the importance matrix")
    return GgufBlocks(entry, format, importance)


def _fallback(entry: Entry, format: str) -> str:
    """The smallest type of 32 values that has more bits, or else the type that it has."""
    if entry.shape[-1] % 32:
        return entry.format
    return next(name for name in _SMALL_BLOCKS if find_format(name).bits > find_format(format).bits)
