"""What a matrix is, by its name. A checkpoint does not say which its layers are."""

import re

from floatx.checkpoint.views import Lazy

# These hold the weights of their linear layers transposed, in a class that loaders pass over.
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")

USUALLY_DENSE = re.compile(
    r"embed|norm|router|lm_head|conv|bias|vision|visual|audio|projector|pooler"
    r"|(^|\.)(\w*gate|wte|wpe|shared|head|output|score|classifier)\.weight$"
)
LINEAR = re.compile(
    r"(^|\.)(\w+_proj\w*|in_proj\w*|w?[qkvo]|w[123]|w(q|kv|o|i)_\w|wi|W?qkv|c_attn|c_fc|fc_?\w+"
    r"|dense\w*|query|key|value|query_key_value)\.weight$"
)
VOCABULARY = re.compile(r"(^|\.)(embed_tokens|wte|lm_head)\.weight$")
"""The embeddings and the output layer."""

_FUSED = {
    **dict.fromkeys(("k_proj", "v_proj"), "q_proj"),
    **{"up_proj": "gate_proj", "w3": "w1", "kv_a_proj_with_mqa": "q_a_proj"},
}


def module(matrix: Lazy) -> str:
    return matrix.name.removesuffix(".weight")


def is_expert(matrix: Lazy) -> bool:
    return ".experts." in matrix.name


def fused_name(matrix: Lazy) -> str:
    """The first of the modules that serving engines join this one with, such as q for k and v."""
    parent, dot, layer = module(matrix).rpartition(".")
    return parent + dot + _FUSED.get(layer, layer)
