from typing import Any

from ._base.arrays import Array
from ._base.backend import Bags, Context, Scoring
from ._base.layout import Layout

# _base.backend.Backend

LINEAR_PANEL_ROWS: tuple[float, float]

class Tensor:
    rows: int
    takes_int8: bool
    def __init__(self, layout: Layout) -> None: ...

def matrix(array: Array, format: str) -> Tensor: ...
def decode(
    tensor: Tensor,
    indices: Array | None,
    out: Array,
    dtype: str,
    round_operands: bool,
    fresh: bool,
    threads: int,
) -> None: ...
def linear(x: Tensor, weights: Tensor, out: Array, int8: bool, threads: int) -> None: ...

class Tables:
    def __init__(self, matrices: tuple[Tensor, ...], remap: tuple[Array | None, ...]) -> None: ...

def embedding_bag(
    tables: Tables, bags: Bags, out: Array, fresh: bool, check: bool, threads: int
) -> None: ...
def block_maxima(source: Tensor, target: Tensor, of: str, check: bool, threads: int) -> None: ...
def compute_scales(
    maxima: Array, rule: str, element: str, global_scale: Array | None, scales: Array, threads: int
) -> None: ...
def encode_elements(
    source: Tensor, target: Tensor, saturate: bool, through_bf16: bool, check: bool, threads: int
) -> None: ...
def encode_rowwise(source: Tensor, target: Tensor, check: bool, threads: int) -> None: ...
def tcq_encode(
    x: Tensor,
    bits: int,
    levels: Array,
    alpha: float,
    float64: bool,
    out: Array,
    check: bool,
    threads: int,
) -> None: ...
def tcq_transform(x: Tensor, name: str, out: Array, check: bool, threads: int) -> None: ...

# What only the CPU does

TOKEN_TILE: int

def attend(
    queries: Array,
    context: Context,
    mask: Tensor | None,
    scoring: Scoring,
    out: Array,
    lse: Array,
    threads: int,
) -> None: ...
def put_tokens(
    exact: Array,
    slot: int,
    keys: tuple[int | Array, tuple[int, ...], str],
    values: tuple[int | Array, tuple[int, ...], str],
) -> int: ...
def encode_gguf(
    source: Tensor, target: Tensor, importance: Tensor | None, threads: int
) -> None: ...
def gguf_runs(format: str) -> tuple[int, int]: ...
def feed_gguf(
    values: Array, target: Tensor, feedback: tuple[Array, Array, Array], threads: int
) -> None: ...
def feed_levels(
    values: Array,
    spacing: tuple[float, float, float, float],
    scales: Array,
    biases: Array | None,
    group: int,
    feedback: tuple[Array, Array, Array],
    out: Array,
    threads: int,
) -> None: ...
def integer_scales(
    source: Tensor, target: Tensor, searches: bool, importance: Tensor | None, threads: int
) -> None: ...
def round_integers(source: Tensor, target: Tensor, quotients: str, threads: int) -> None: ...
def apply_layer(
    x: tuple[int | Array, tuple[int, ...], str],
    weights: Tensor,
    bias: Array | None,
    int8: bool,
    threads: int,
) -> Array | None: ...

# The processor

ISAS: tuple[str, ...]

def host() -> dict[str, Any]: ...
def force_isa(name: str | None) -> None: ...
def active_isa() -> str: ...
def active_decode_isa(format: str, dtype: str) -> str: ...
def describe_x86(
    vendor: bytes,
    leaf1_eax: int,
    leaf1_ecx: int,
    leaf7_ebx: int,
    xcr0: int,
    leaf7_ecx: int = 0,
    leaf7_1_eax: int = 0,
) -> dict[str, Any]: ...
def choose_decode_isa(
    description: dict[str, Any], forced: str | None, format: str, dtype: str
) -> str: ...
def disable_dot_product() -> None: ...
def enable_dot_product() -> None: ...
