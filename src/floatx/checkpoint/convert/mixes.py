"""llama-quantize's mixes: a base type, and more bits for the tensors that need them most."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from floatx._registry.formats import find_format
from floatx.checkpoint.files.gguf import Metadata
from floatx.checkpoint.models import GgufModel

Rule: TypeAlias = str | Mapping[str, str]
"""A type, or types under conditions. The first whose words all hold decides: see `_of_model` and
`_of_layer`."""


class Mix(NamedTuple):
    name: str
    base: str
    rules: Mapping[str, Rule]
    """By kind of tensor."""

    @property
    def is_low(self) -> bool:
        return self.base.startswith(("iq1", "iq2"))

    def needs_importance(self, formats: set[str]) -> bool:
        """Whether llama-quantize demands it for a file that ends up with these formats."""
        starved = {"iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"}
        return bool(formats & (starved | {"q2_k"} if self.name == "Q2_K_S" else starved))


def _mix(name: str, base: str, **rules: Rule) -> tuple[str, Mix]:
    return name, Mix(name, base, {"output": "q6_k"} | rules)


# fmt: off
_MORE: dict[str, Rule] = dict(attn_v={"more": "q6_k"}, ffn_down={"more": "q6_k"})
_IQ4: dict[str, Rule] = dict(attn_v={"gqa": "q5_k"}, ffn_down={"first bare": "q5_k"})
_LOW: dict[str, Rule] = dict(
    attn_v={"gqa": "q4_k", "experts": "q4_k", "": "q2_k"}, ffn_down={"first": "q2_k"},
    token_embd="q2_k", output="q5_k")
_LOW_IQ3: dict[str, Rule] = dict(
    attn_v={"gqa": "q4_k", "experts": "q4_k", "": "iq3_s"}, ffn_down={"first": "iq3_s"},
    attn_output="iq3_s", token_embd="iq3_s", output="q5_k")

MIXES = dict([
    _mix("Q8_0",    "q8_0",    output="q8_0"),
    _mix("Q6_K",    "q6_k"),
    _mix("Q5_K_M",  "q5_k",    **_MORE),
    _mix("Q5_K_S",  "q5_k"),
    _mix("Q5_1",    "q5_1"),
    _mix("Q5_0",    "q5_0",    ffn_down={"first imatrix": "q5_1"}),
    _mix("Q4_K_M",  "q4_k",    **_MORE),
    _mix("Q4_K_S",  "q4_k",    attn_v={"first_4": "q5_k"}, ffn_down={"first": "q5_k"}),
    _mix("Q4_1",    "q4_1"),
    _mix("Q4_0",    "q4_0",    ffn_down={"first imatrix": "q4_1"}),
    _mix("IQ4_NL",  "iq4_nl",  **_IQ4),
    _mix("IQ4_XS",  "iq4_xs",  **_IQ4),
    _mix("Q3_K_L",  "q3_k",    attn_v="q5_k", attn_output="q5_k", ffn_down="q5_k"),
    _mix("Q3_K_M",  "q3_k",    attn_v={"first_2": "q5_k", "": "q4_k"}, attn_output="q4_k",
                               ffn_down={"very_first": "q5_k", "": "q4_k"}),
    _mix("Q3_K_S",  "q3_k"),
    _mix("Q2_K",    "q2_k",    attn_v={"gqa": "q4_k", "": "q3_k"}, attn_output="q3_k",
                               ffn_down="q3_k"),
    _mix("Q2_K_S",  "q2_k",    attn_v={"gqa": "q4_k"}, ffn_down={"first": "q4_k"}),
    _mix("IQ3_M",   "iq3_s",   attn_v="q4_k", attn_output="q4_k",
                               ffn_down={"first": "q4_k", "more 8_experts": "q4_k"}),
    _mix("IQ3_S",   "iq3_s",   attn_v={"gqa": "q4_k"}),
    _mix("IQ3_XS",  "iq3_s",   attn_v={"gqa": "q4_k"}, attn_q="iq3_xxs", attn_k="iq3_xxs",
                               ffn_gate={"middle": "iq3_xxs"}, ffn_up={"middle": "iq3_xxs"}),
    _mix("IQ3_XXS", "iq3_xxs", attn_v={"gqa": "q4_k", "bare": "iq3_s"}, attn_q="iq2_s",
                               attn_k="iq2_s", attn_output="iq3_s",
                               ffn_down={"first bare": "q4_k", "bare": "q3_k"},
                               token_embd="iq3_s", output="q5_k"),
    _mix("IQ2_M",   "iq2_s",   **_LOW_IQ3),
    _mix("IQ2_S",   "iq2_xs",  **_LOW_IQ3),
    _mix("IQ2_XS",  "iq2_xs",  **_LOW),
    _mix("IQ2_XXS", "iq2_xxs", **_LOW),
    _mix("IQ1_M",   "iq1_m",   **_LOW, attn_output="iq2_xxs"),
    _mix("IQ1_S",   "iq1_s",   **_LOW, attn_output="iq2_xxs"),
])
# fmt: on

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_KEEP_ATTN_OUTPUT = ("Q8_0", "Q6_K", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q3_K_L", "Q2_K_S")

FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
"""For rows that are not multiples of 256. Those of the IQ types are iq4_nl."""

_KINDS = {
    "token_embd": r"^(per_layer_)?token_embd\.weight$",
    "output": r"^output\.weight$",
    "attn_v": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    **{kind: rf"{kind}\.weight" for kind in ("attn_k", "attn_q", "attn_output")},
    **{kind: kind for kind in ("ffn_up", "ffn_gate", "ffn_down")},
}


def find(name: Any) -> Mix:
    if not isinstance(name, str):
        raise TypeError(f"mix must be a name such as 'Q4_K_M', not {name!r}")
    if mix := MIXES.get(_ALIASES.get(name.upper(), name.upper())):
        return mix
    raise ValueError(
        f"there is no mix {name!r}, only {', '.join(MIXES)}. "
        "For one type, such as f16, pass it as --to"
    )


def types(mix: Mix, model: GgufModel, matrices: list[str], has_imatrix: bool) -> dict[str, str]:
    """The type of each of the model's `matrices`, before any fallback."""
    of_model = _of_model(model.fields) | {"imatrix" if has_imatrix else "bare"}
    n_layers = _setting(model.fields, "block_count") or 1 + max(map(_layer, matrices), default=0)
    chosen = {}
    for kind, names in _by_kind(matrices).items():
        for position, name in enumerate(names):
            # Not every layer has attention, and one with experts may have several of a kind.
            is_counted = kind == "attn_v" or mix.is_low or "any_experts" not in of_model
            i = position if is_counted else _layer(name)
            facts = of_model | _of_layer(i, len(names) if kind == "attn_v" else n_layers)
            is_ragged = model.entries[name].shape[-1] % find_format(mix.base).block
            chosen[name] = "q8_0" if kind == "output" and is_ragged else _type(mix, kind, facts)
    return chosen


def _type(mix: Mix, kind: str, facts: set[str]) -> str:
    if "8_experts" in facts:  # beside which attention is small
        if kind in ("attn_k", "attn_v"):
            return "q4_k" if mix.is_low else "q8_0"
        if kind == "attn_output":
            return mix.base if mix.name in _KEEP_ATTN_OUTPUT else "q5_k"
    rule = mix.rules.get(kind, {})
    cases = {"": rule} if isinstance(rule, str) else rule
    format = next((f for words, f in cases.items() if {*words.split()} <= facts), mix.base)
    is_raised = kind == "attn_v" and "70b" in facts and not mix.is_low
    return "q5_k" if is_raised and format in ("q3_k", "q4_k") else format


def _of_model(fields: Metadata) -> set[str]:
    heads = _setting(fields, "attention.head_count")
    kv_heads = _setting(fields, "attention.head_count_kv", heads)
    experts, layers = _setting(fields, "expert_count"), _setting(fields, "block_count")
    has_70b = ("qwen2", "olmo", "deci", *["llama"] * (heads != kv_heads))
    return _true(
        {
            "gqa": 0 < 4 * kv_heads <= heads,
            "any_experts": experts > 1,
            "experts": experts >= 4,
            "8_experts": experts == 8,
            "70b": layers == 80 and _architecture(fields) in has_70b,
        }
    )


def _of_layer(i: int, n: int) -> set[str]:
    is_middle = n // 8 <= i < 7 * n // 8
    return _true(
        {
            "first_2": i < 2,
            "first_4": i < 4,
            "very_first": i < n // 16,
            "first": i < n // 8,
            "middle": is_middle,
            "more": not is_middle or (i - n // 8) % 3 == 2,
        }
    )


def _true(facts: Mapping[str, bool]) -> set[str]:
    return {word for word, holds in facts.items() if holds}


def _by_kind(matrices: list[str]) -> dict[str, list[str]]:
    """In order of layers. Embeddings that serve as the output layer count as that."""
    kinds = defaultdict(list)
    for name in sorted(matrices, key=lambda name: (_layer(name), name)):
        kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), "")
        is_tied = kind == "token_embd" and "output.weight" not in matrices
        kinds["output" if is_tied else kind].append(name)
    return kinds


def _layer(name: str) -> int:
    found = re.match(r"blk\.(\d{1,9})\.", name)
    return int(found[1]) if found else -1


def _architecture(fields: Metadata) -> Any:
    return fields["general.architecture"].value() if "general.architecture" in fields else None


def _setting(fields: Metadata, key: str, default: int = 0) -> int:
    """The first layer's, where each has its own."""
    field = fields.get(f"{_architecture(fields)}.{key}")
    value = field and field.value()
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, int) else default
