"""The families of models, as tables that serve both directions.

Settings go by the names that Llama's config has for them; a family's `spelling` gives its own.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from floatx.checkpoint.views import Change, Regrouped, Shifted, Transposed


class Module(NamedTuple):
    """What transformers has for one of GGUF's names."""

    name: str
    """`{}` stands for the number of an expert."""
    change: Callable[[int, int], Change] = lambda heads, head_size: Change()
    """On the way to GGUF."""
    bias: bool | str = False
    """Whether it has one, or the setting that says so."""


class Family(NamedTuple):
    architecture: str
    """llama.cpp's name."""
    model_class: str
    modules: Mapping[str, Module]
    """By GGUF's name: those outside the layers, below `root` except for the output layer."""
    layer: Mapping[str, Module]
    keys: tuple[str, ...]
    """Those of `KEYS` that it has."""
    defaults: Mapping[str, Any]
    """What transformers takes an absent setting for."""
    assumed: Mapping[str, tuple[Any, ...]]
    """Settings that llama.cpp cannot be told, with the values for which it is right all the same.
    The way back writes the first."""
    rope: tuple[str, ...] = ("linear", "yarn")
    """The kinds of scaling that both sides have."""
    root: str = "model"
    layers: str = "layers"
    spelling: Mapping[str, str] = {}
    can_tie: bool = True
    """Whether llama.cpp takes the embeddings for a missing output layer."""


KEYS: dict[str, tuple[str, str]] = {
    "block_count": ("num_hidden_layers", "u32"),
    "context_length": ("max_position_embeddings", "u32"),
    "embedding_length": ("hidden_size", "u32"),
    "feed_forward_length": ("intermediate_size", "u32"),
    "attention.head_count": ("num_attention_heads", "u32"),
    "attention.head_count_kv": ("num_key_value_heads", "u32"),
    "attention.key_length": ("head_dim", "u32"),
    "attention.value_length": ("head_dim", "u32"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "f32"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "f32"),
    "rope.freq_base": ("rope_theta", "f32"),
    "rope.freq_base_swa": ("rope_local_base_freq", "f32"),
    "vocab_size": ("vocab_size", "u32"),
    "expert_count": ("num_experts", "u32"),
    "expert_used_count": ("num_experts_per_tok", "u32"),
    "expert_feed_forward_length": ("moe_intermediate_size", "u32"),
    "final_logit_softcapping": ("final_logit_softcapping", "f32"),
    "use_parallel_residual": ("use_parallel_residual", "bool"),
}
"""From the metadata that follows an architecture's name to its setting and its type. rope.py and
attention.py have the keys that are not one setting."""

_SIZES = ("block_count", "context_length", "embedding_length", "feed_forward_length")
_LAYER_NORM_KEYS = (*_SIZES, "attention.head_count", "attention.layer_norm_epsilon")
_KEYS = (
    *(*_SIZES, "attention.head_count", "attention.head_count_kv"),
    *("attention.layer_norm_rms_epsilon", "rope.freq_base"),
)
_HEAD_SIZE = ("attention.key_length", "attention.value_length")
_EXPERTS = ("expert_count", "expert_used_count")
_SILU = {"hidden_act": ("silu", "swish")}
_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")


def _pairs(heads: int, head_size: int) -> Change:
    """transformers rotates the two halves of a head together, and llama.cpp neighbours."""
    return Regrouped(2, head_size // 2)


def _queries_first(heads: int, head_size: int) -> Change:
    return Regrouped(heads, 3, head_size)


def _transposed(heads: int, head_size: int) -> Change:
    return Transposed()


def _plus_one(heads: int, head_size: int) -> Change:
    return Shifted(1)


def _experts(parent: str, gate: str, up: str, down: str) -> dict[str, Module]:
    return {
        "ffn_gate_inp": Module(f"{parent}.gate"),
        "ffn_gate_exps": Module(f"{parent}.experts.{{}}.{gate}"),
        "ffn_up_exps": Module(f"{parent}.experts.{{}}.{up}"),
        "ffn_down_exps": Module(f"{parent}.experts.{{}}.{down}"),
    }


def _with(modules: Mapping[str, Module], *names: str, **changes: Any) -> dict[str, Module]:
    """Changes the modules of those names, or else all."""
    return {**modules} | {name: modules[name]._replace(**changes) for name in names or modules}


_MODULES = {
    "token_embd": Module("embed_tokens"),
    "output_norm": Module("norm"),
    "output": Module("lm_head"),
}
_NORMS = {"attn_norm": Module("input_layernorm"), "ffn_norm": Module("post_attention_layernorm")}
_HEAD_NORMS = {"attn_q_norm": Module("self_attn.q_norm"), "attn_k_norm": Module("self_attn.k_norm")}
_ATTENTION = {
    "attn_q": Module("self_attn.q_proj"),
    "attn_k": Module("self_attn.k_proj"),
    "attn_v": Module("self_attn.v_proj"),
    "attn_output": Module("self_attn.o_proj"),
}
_PAIRED = _with(_ATTENTION, "attn_q", "attn_k", change=_pairs)
_MLP = {
    "ffn_gate": Module("mlp.gate_proj"),
    "ffn_up": Module("mlp.up_proj"),
    "ffn_down": Module("mlp.down_proj"),
}

_LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    _MODULES,
    _NORMS | _with(_PAIRED, bias="attention_bias") | _with(_MLP, bias="mlp_bias"),
    keys=(*_KEYS, *_HEAD_SIZE, "vocab_size"),
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    assumed=_SILU,
    rope=("linear", "yarn", "llama3", "longrope"),
)
_MISTRAL = _LLAMA._replace(
    model_class="MistralForCausalLM",
    layer=_NORMS | _PAIRED | _MLP,
    defaults={
        **_LLAMA.defaults,
        **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    },
)
_MIXTRAL = _LLAMA._replace(
    model_class="MixtralForCausalLM",
    layer=_NORMS | _PAIRED | _experts("block_sparse_moe", "w1", "w3", "w2"),
    keys=(*_LLAMA.keys, *_EXPERTS),
    defaults={
        **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
        **{"rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2, "sliding_window": None},
    },
    spelling={"num_experts": "num_local_experts"},
)
_QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    _MODULES,
    _NORMS | _with(_ATTENTION, "attn_q", "attn_k", "attn_v", bias=True) | _MLP,
    keys=_KEYS,
    defaults={
        **_LLAMA.defaults,
        **{"max_position_embeddings": 32768, "num_key_value_heads": 32},
        **{"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28},
    },
    assumed=_SILU,
)
_QWEN3 = _QWEN2._replace(
    architecture="qwen3",
    model_class="Qwen3ForCausalLM",
    layer=_NORMS | _ATTENTION | _HEAD_NORMS | _MLP,
    keys=(*_KEYS, *_HEAD_SIZE),
    defaults={**_QWEN2.defaults, "head_dim": 128},
    assumed=_SILU | {"attention_bias": (False,)},
)
_QWEN3_MOE = _QWEN3._replace(
    architecture="qwen3moe",
    model_class="Qwen3MoeForCausalLM",
    layer=_NORMS | _ATTENTION | _HEAD_NORMS | _experts("mlp", "gate_proj", "up_proj", "down_proj"),
    keys=(*_QWEN3.keys, *_EXPERTS, "expert_feed_forward_length"),
    defaults={
        **_LLAMA.defaults,
        **{"max_position_embeddings": 32768, "num_key_value_heads": 4, "norm_topk_prob": False},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        **{"sliding_window": 4096, "use_sliding_window": False},
    },
    assumed={
        **_QWEN3.assumed,
        **{"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    },
)
_GEMMA3_NORMS = {
    **{"attn_norm": Module("input_layernorm"), **_HEAD_NORMS},
    "post_attention_norm": Module("post_attention_layernorm"),
    "ffn_norm": Module("pre_feedforward_layernorm"),
    "post_ffw_norm": Module("post_feedforward_layernorm"),
}
_GEMMA3 = Family(
    "gemma3",
    "Gemma3ForCausalLM",
    _with(_MODULES, "output_norm", change=_plus_one),
    _with(_GEMMA3_NORMS, change=_plus_one) | _ATTENTION | _MLP,
    keys=(*_KEYS, *_HEAD_SIZE, "rope.freq_base_swa", "final_logit_softcapping"),
    defaults={
        **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216},
        **{"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4},
        **{"head_dim": 256, "query_pre_attn_scalar": 256, "max_position_embeddings": 131072},
        **{"rms_norm_eps": 1e-6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        **{"sliding_window": 4096, "final_logit_softcapping": None, "tie_word_embeddings": True},
    },
    assumed={
        "hidden_activation": ("gelu_pytorch_tanh", *_GELUS),
        "attention_bias": (False,),
        "attn_logit_softcapping": (None,),
        "use_bidirectional_attention": (False,),
    },
)
_PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    _MODULES,
    {
        **_NORMS,
        "attn_qkv": Module("self_attn.qkv_proj"),
        "attn_output": Module("self_attn.o_proj"),
        "ffn_up": Module("mlp.gate_up_proj"),
        "ffn_down": Module("mlp.down_proj"),
    },
    keys=_KEYS,
    defaults={
        **{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        **{"rms_norm_eps": 1e-5, "rope_theta": 1e4, "partial_rotary_factor": 1.0},
        "sliding_window": None,
    },
    assumed=_SILU,
    rope=("longrope",),
)
_GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    {
        "token_embd": Module("wte"),
        "position_embd": Module("wpe"),
        "output_norm": Module("ln_f", bias=True),
        "output": Module("lm_head"),
    },
    {
        "attn_norm": Module("ln_1", bias=True),
        "attn_qkv": Module("attn.c_attn", _transposed, bias=True),
        "attn_output": Module("attn.c_proj", _transposed, bias=True),
        "ffn_norm": Module("ln_2", bias=True),
        "ffn_up": Module("mlp.c_fc", _transposed, bias=True),
        "ffn_down": Module("mlp.c_proj", _transposed, bias=True),
    },
    keys=_LAYER_NORM_KEYS,
    defaults={
        **{"vocab_size": 50257, "max_position_embeddings": 1024},
        **{"layer_norm_eps": 1e-5, "tie_word_embeddings": True},
    },
    assumed={
        "activation_function": _GELUS,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    rope=(),
    root="transformer",
    layers="h",
    spelling={
        **{"num_hidden_layers": "n_layer", "max_position_embeddings": "n_positions"},
        **{"hidden_size": "n_embd", "intermediate_size": "n_inner"},
        **{"num_attention_heads": "n_head", "layer_norm_eps": "layer_norm_epsilon"},
    },
)
_GPT_NEOX = Family(
    "gptneox",
    "GPTNeoXForCausalLM",
    {
        "token_embd": Module("embed_in"),
        "output_norm": Module("final_layer_norm", bias=True),
        "output": Module("embed_out"),
    },
    {
        **_with(_NORMS, bias=True),
        "attn_qkv": Module("attention.query_key_value", _queries_first, bias=True),
        "attn_output": Module("attention.dense", bias=True),
        "ffn_up": Module("mlp.dense_h_to_4h", bias=True),
        "ffn_down": Module("mlp.dense_4h_to_h", bias=True),
    },
    keys=(*_LAYER_NORM_KEYS, "rope.freq_base", "use_parallel_residual"),
    defaults={
        **{"max_position_embeddings": 2048, "intermediate_size": 24576, "layer_norm_eps": 1e-5},
        **{"rope_theta": 1e4, "partial_rotary_factor": 0.25, "use_parallel_residual": True},
    },
    assumed={"hidden_act": ("gelu", *_GELUS), "attention_bias": (True,)},
    root="gpt_neox",
    spelling={"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    can_tie=False,
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "mixtral": _MIXTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "gemma3_text": _GEMMA3,
    "phi3": _PHI3,
    "gpt2": _GPT2,
    "gpt_neox": _GPT_NEOX,
}
"""By `model_type`. A GGUF file returns as the first of its architecture that fits."""

MULTIMODAL = {"gemma3": "gemma3_text"}
"""Types whose `text_config` describes a family."""

OTHER_SETTINGS = (
    *("model_type", "architectures", "tie_word_embeddings", "head_dim", "layer_types"),
    *("rope_scaling", "rope_parameters", "original_max_position_embeddings"),
    *("sliding_window_pattern", "attention_bias", "mlp_bias"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id"),
)
"""Those that are read, though no family's keys, defaults or assumptions need name them."""
