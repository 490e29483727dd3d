from typing import Any

from ._arrays import Array
from ._bags import Bags
from ._layout import Layout

FORMATS: tuple[dict[str, Any], ...]
ISAS: tuple[str, ...]
MAX_AXES: int
SCALE_RULES: dict[str, str]
LINEAR_PANEL_ROWS: tuple[int, int]

class Tensor:
    layout: Layout
    def __init__(self, layout: Layout) -> None: ...

def decode(
    tensor: Tensor,
    indices: Array | None,
    out: Array,
    dtype: str,
    round_operands: bool,
    fresh: bool,
    threads: int,
) -> None: ...
def decode_transposed(tensor: Tensor, out: Array, dtype: str, threads: int) -> None: ...
def linear(x: Tensor, weights: Tensor, out: Array, int8: bool, threads: int) -> None: ...
def pool_by_offsets(
    table: Tensor,
    indices: Array,
    offsets: Array,
    weights: Array | None,
    mode: str,
    has_last: bool,
    threads: int,
) -> Array | None: ...
def embedding_bag(
    table: Tensor,
    scale: Array | None,
    bias: Array | None,
    bags: Bags,
    out: Array,
    fresh: bool,
    threads: int,
) -> bool: ...
def host() -> dict[str, Any]: ...
def force_isa(name: str | None) -> None: ...
def active_isa() -> str: ...
def active_decode_isa(format: str, dtype: str) -> str: ...
def describe_x86(
    vendor: bytes, leaf1_eax: int, leaf1_ecx: int, leaf7_ebx: int, xcr0: int
) -> dict[str, Any]: ...
def choose_decode_isa(
    description: dict[str, Any], forced: str | None, format: str, dtype: str
) -> str: ...
def tcq_encode(
    x: Tensor,
    bits: int,
    levels: Array,
    alpha: float,
    float64: bool,
    out: Array,
    check: bool,
    threads: int,
) -> int: ...
def tcq_transform(x: Tensor, name: str, out: Array, check: bool, threads: int) -> int: ...

GGUF_ENCODERS: tuple[str, ...]

def encode_gguf(
    source: Tensor, target: Tensor, importance: Tensor | None, fault: Array, threads: int
) -> None: ...
