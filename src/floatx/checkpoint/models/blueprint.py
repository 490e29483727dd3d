"""A model's config, read for its family: its sizes, and the shape of each tensor."""

from collections.abc import Collection, Mapping
from typing import Any

from floatx._base.arrays import Shape
from floatx._base.errors import FormatError
from floatx.checkpoint.files.config import Settings

from .families import FAMILIES, KEYS, MULTIMODAL, OTHER_SETTINGS, Family
from .values import real, size

_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_LIMITS = {"num_hidden_layers": 1 << 12, "vocab_size": 1 << 22, "head_dim": 1 << 16}
"""Far above any model's needs. Lists of these lengths are made before any tensor confirms them."""


class Blueprint:
    """Making one checks the sizes, and not yet whether llama.cpp can honour every setting."""

    def __init__(
        self, config: Mapping[str, Any], place: object, amended: Collection[str] = ()
    ) -> None:
        """The `amended` settings prevail over any other spelling of them."""
        given = Settings({**config}, place)
        self.is_multimodal = given.word("model_type") in MULTIMODAL
        self.family = family = _family(given)
        if self.is_multimodal:
            inner = given.section("text_config")
            config = {**config, **(config["text_config"] if inner else {})}
        defaults = {self.spelled(key): value for key, value in family.defaults.items()}
        spelled = in_older_spelling(config, family, place)
        spelled |= {self.spelled(key): config[key] for key in amended}
        if "sliding_window_pattern" in amended:
            spelled.pop("layer_types", None)
        self.config, self.amended = Settings(defaults | spelled, place), {*amended}
        self.nulls = {key for key, value in config.items() if value is None}

        self.n_layers = self.size("num_hidden_layers")
        self.context = self.size("max_position_embeddings")
        self.width, self.heads = self.size("hidden_size"), self.size("num_attention_heads")
        has_groups = "attention.head_count_kv" in family.keys
        self.kv_heads = self.size("num_key_value_heads", self.heads) if has_groups else self.heads
        self.head_size = self.size("head_dim", self.width // self.heads)
        self.inner = self.size("intermediate_size", 4 * self.width)
        self.n_tokens = self.size("vocab_size")
        self.n_experts = self.size("num_experts") if "expert_count" in family.keys else 0
        self._check_sizes()

    def spelled(self, setting: str) -> str:
        return self.family.spelling.get(setting, setting)

    def settings(self) -> set[str]:
        """The names of all that may have a bearing on the GGUF file."""
        family = self.family
        names = {*(KEYS[key][0] for key in family.keys), *family.defaults, *family.assumed}
        return {*names, *map(self.spelled, names), *OTHER_SETTINGS}

    def size(self, setting: str, default: int = 0) -> int:
        key = self.spelled(setting)
        return default if default and key not in self.config.values else size(self.config, key)

    def value(self, key: str) -> Any:
        """Of one of `KEYS`; None if the model does without."""
        setting, kind = KEYS[key]
        derived = {
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "intermediate_size": self.inner,
        }
        if kind == "u32":
            return derived.get(setting) or self.size(setting)
        if kind == "bool":
            return self.config.flag(setting)
        if self.family.defaults.get(setting, ...) is None and not self.config.values.get(setting):
            return None
        return real(self.config, self.spelled(setting))

    @property
    def is_tied(self) -> bool:
        return self.config.flag("tie_word_embeddings")

    def shape(self, name: str) -> Shape:
        """Of the weight that GGUF calls so, after any `blk.0.`."""
        width, inner = self.width, self.inner
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        if name.endswith("_exps"):
            inner = self.size("moe_intermediate_size", inner)
            matrix = (width, inner) if name == "ffn_down_exps" else (inner, width)
            return (self.n_experts, *matrix)
        if name.endswith("_norm"):
            return (self.head_size if name in ("attn_q_norm", "attn_k_norm") else width,)
        is_fused = any(
            module.name.endswith("gate_up_proj") for module in self.family.layer.values()
        )
        return {
            "token_embd": (self.n_tokens, width),
            "position_embd": (self.context, width),
            "output": (self.n_tokens, width),
            "attn_q": (queries, width),
            "attn_k": (keys, width),
            "attn_v": (keys, width),
            "attn_qkv": (queries + 2 * keys, width),
            "attn_output": (width, queries),
            "ffn_gate_inp": (self.n_experts, width),
            "ffn_gate": (inner, width),
            "ffn_up": (2 * inner if is_fused else inner, width),
            "ffn_down": (width, inner),
        }[name]

    def refusal(self, key: str, fault: str) -> FormatError:
        """For a setting with which llama.cpp would compute something else, and say nothing."""
        return self.config.error(key, f"but llama.cpp {fault}")

    def _check_sizes(self) -> None:
        for setting, most in _LIMITS.items():
            if self.size(setting, 1) > most:
                raise self.config.error(self.spelled(setting), f"past the limit of {most}")
        if self.heads % self.kv_heads:
            raise self.config.error(
                "num_key_value_heads", f"which does not divide the {self.heads} heads"
            )
        has_head_size = "attention.key_length" in self.family.keys
        if not has_head_size and self.heads * self.head_size != self.width:
            raise self.refusal(
                "head_dim" if "head_dim" in self.config.values else self.spelled("hidden_size"),
                f"needs the {self.heads} heads of {self.family.architecture} to fill the width",
            )
        if self.family.rope and self.head_size % 2:
            raise self.config.error("head_dim", f"and heads of {self.head_size} cannot be rotated")
        if self.n_experts and self.size("num_experts_per_tok") > self.n_experts:
            raise self.config.error("num_experts_per_tok", f"of only {self.n_experts} experts")


def _family(config: Settings) -> Family:
    model_type = config.word("model_type")
    family = FAMILIES.get(MULTIMODAL.get(model_type, model_type))
    if family is None:
        known = ", ".join(sorted({*FAMILIES, *MULTIMODAL}))
        raise config.error("model_type", f"which floatx does not convert to GGUF; it knows {known}")
    if not all(name.endswith((*_HEADS, "Model")) for name in config.words("architectures")):
        raise config.error("architectures", "where a model that generates text is expected")
    is_foreign = config.words("architectures") not in ([], [family.model_class])
    if is_foreign and "AutoModelForCausalLM" in config.section("auto_map").values:
        raise config.error(
            "architectures", f"whose own code may compute otherwise than {family.model_class}"
        )
    return family


def in_older_spelling(config: Mapping[str, Any], family: Family, place: object) -> dict[str, Any]:
    """transformers 5 gathers the base and the scaling in `rope_parameters`, and renames a few."""
    found, given = dict(config), Settings({**config}, place)
    rope = given.section("rope_parameters")
    if "full_attention" in rope.values or "sliding_attention" in rope.values:
        local, rope = rope.section("sliding_attention"), rope.section("full_attention")
        if local.word("rope_type") not in ("", "default"):
            raise local.error("rope_type", "for sliding_attention, which llama.cpp does not scale")
        if "rope_theta" in local.values:
            found["rope_local_base_freq"] = local.values["rope_theta"]
    scaling = rope.values | given.section("rope_scaling").values
    if given.section("rope_scaling").word("type"):  # over a rope_type of "default"
        scaling["rope_type"] = given.section("rope_scaling").values.get("rope_type")
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in scaling:
            found[family.spelling.get(key, key)] = scaling.pop(key)
    found["rope_scaling"] = scaling
    for ours, theirs in {"num_local_experts": "num_experts", **family.spelling}.items():
        for one, other in ((ours, theirs), (theirs, ours)):
            if found.get(one) is None and found.get(other) is not None:
                found[one] = found[other]
    return found
