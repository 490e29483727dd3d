"""The seam between the verbs and the two back ends, `_cpu` and `cuda`.

A back end trusts its arguments, as the verbs have checked them. Outputs are contiguous. What only a
kernel can find out is reported in one way: by raising `Fault`. With `check=False`, a back end for
which that would cost a synchronisation does not look.
"""

from typing import Any, NamedTuple, Protocol, TypeAlias

from .arrays import Array
from .layout import Layout

Handle: TypeAlias = Any
"""What a back end's own `Tensor` and `matrix` return. It has the number of its `rows`, and
whether it `takes_int8` activations."""

# In the order of fx_bag_mode, fx_maximum_of and fx_tcq_map.
MODES = ("sum", "mean", "max")
MAXIMA = ("magnitudes", "values", "negated")
TCQ_MAPS = ("rotate", "unrotate", "whiten")


class Fault(Exception):
    """A kernel met a value that it cannot take. The verb finds the words for that."""

    def __init__(self, position: int) -> None:
        self.position = position
        """In C order: that of the first such value, or where its group, row or array begins."""


class Bags(NamedTuple):
    """What a back end pools. The arrays are contiguous, and their values may be unchecked."""

    indices: Array
    """int32 or int64"""
    offsets: Array
    """Likewise. Where each bag starts, table after table, and perhaps where the last ends."""
    weights: Array | None
    """float32"""
    padding: int
    """The row that is left out, or -1. Not for tables with a map."""
    mode: str

    def arrays(self) -> list[Array]:
        return [self.indices, self.offsets, *([] if self.weights is None else [self.weights])]


class Layer(NamedTuple):
    """The steps around a product that a GPU takes in the same launches. Arrays are contiguous."""

    rotates: bool = False
    """x is first rotated, for a trellis format that is read as stored."""
    order: Array | None = None
    """The int64 column of x, which is of plain floats, for each place of a stored row."""
    experts: Array | None = None
    """The int64 matrix of the weights for each row of the result, which is NaN if there is
    no such matrix. Each row of x serves as many in turn."""
    row_scale: Array | None = None
    """A factor for each row of the weights, of one of OUTPUTS. Likewise `bias`, which follows."""
    bias: Array | None = None


class Segment(NamedTuple):
    """Consecutive tokens of a context (cpu/ops/attention/job.h)."""

    keys: Handle
    values: Handle
    position: int
    n_tokens: int
    skip: int = 0
    key_centres: Array | None = None
    value_centres: Array | None = None


class Context(NamedTuple):
    """What queries attend to."""

    segments: list[Segment]
    n_heads: int
    """Of keys and values, over all leading axes."""
    n_tokens: int
    value_size: int
    window: int


class Scoring(NamedTuple):
    causal: bool
    scale: float
    softcap: float
    """0 for none."""


class Backend(Protocol):
    LINEAR_PANEL_ROWS: tuple[float, float]
    """From this many rows of x, BLAS on decoded panels wins: in float32, and with int8."""

    def Tensor(self, layout: Layout) -> Handle: ...

    def matrix(self, array: Array, format: str) -> Handle:
        """A quicker `Tensor`, for contiguous floats that have an axis and no scales."""

    def decode(
        self,
        tensor: Handle,
        indices: Array | None,
        out: Array,
        dtype: str,
        round_operands: bool,
        fresh: bool,
        threads: int,
    ) -> None:
        """The rows named by int64 `indices`, or all for None. `fresh` if `out` is newly made."""

    def linear(self, x: Handle, weights: Handle, out: Array, int8: bool, threads: int) -> None:
        """x @ weights.T in float32. Neither is empty; `int8` needs integer levels in groups."""

    def Tables(self, matrices: tuple[Handle, ...], remap: tuple[Array | None, ...]) -> Handle:
        """At least one table. A map is contiguous int32 or int64, with entries from -1 on."""

    def embedding_bag(
        self, tables: Handle, bags: Bags, out: Array, fresh: bool, check: bool, threads: int
    ) -> None:
        """Each table has a bag for each row of `out`, and fills its own columns. Bad indices,
        offsets or entries of a map are a fault, and leave `out` alone unless it is `fresh`."""

    def attend(
        self,
        queries: Array,
        context: Context,
        mask: Handle | None,
        scoring: Scoring,
        out: Array,
        lse: Array,
        threads: int,
    ) -> None:
        """`lse` is not empty. `queries` is contiguous, and on the CPU it and `out` are float32."""

    def block_maxima(
        self, source: Handle, target: Handle, of: str, check: bool, threads: int
    ) -> None:
        """Raises each of the target's float32 scales to the largest value of its block."""

    def compute_scales(
        self,
        maxima: Array,
        rule: str,
        element: str,
        global_scale: Array | None,
        scales: Array,
        threads: int,
    ) -> None:
        """Also overwrites `maxima` with the factors that `encode_elements` is to apply."""

    def encode_elements(
        self,
        source: Handle,
        target: Handle,
        saturate: bool,
        through_bf16: bool,
        check: bool,
        threads: int,
    ) -> None:
        """Applies the target's scales as decoding would, and rounds to its codes."""

    def encode_rowwise(self, source: Handle, target: Handle, check: bool, threads: int) -> None: ...

    def tcq_encode(
        self,
        x: Handle,
        bits: int,
        levels: Array,
        alpha: float,
        float64: bool,
        out: Array,
        check: bool,
        threads: int,
    ) -> None: ...

    def tcq_transform(self, x: Handle, name: str, out: Array, check: bool, threads: int) -> None:
        """One of TCQ_MAPS, to float32."""


class GpuBackend(Backend, Protocol):
    """With what NumPy does for the CPU."""

    @property
    def exchange(self) -> Any: ...

    @property
    def namespace(self) -> Any: ...

    def apply_layer(self, x: Handle, weights: Handle, out: Array, int8: bool, layer: Layer) -> None:
        """`linear`, into any of OUTPUTS, in two launches."""

    def encode_gguf(self, source: Handle, target: Handle, check: bool) -> None:
        """Q4_0 to Q8_0, without importance."""

    def encode_blocks(
        self,
        source: Handle,
        target: Handle,
        rule: str,
        multiplies: bool,
        through_bf16: bool,
        check: bool,
    ) -> None:
        """`block_maxima`, `compute_scales` and `encode_elements` in one, for plain floats and
        blocks of whole quads in a row. A fault has no position, and may be a false alarm."""

    # ---- Rows by their indices ----

    def Places(self, indices: Array, n_heads: int, height: int) -> Handle:
        """Contiguous int32 or int64 of shape `[n_heads, n]` or `[1, n]`, into each head's rows."""

    def find_rows(self, places: Handle, check: bool) -> Array:
        """Their int64 numbers over all heads. An index out of range is a fault, and gives -1."""

    def placed(self, target: Handle, places: Handle, divide: bool = False) -> Handle:
        """A target whose encoder writes only those rows, the last mention of each winning. With
        `check`, a fault has no position and leaves all rows as they were."""

    def tcq_encode_rows(
        self, x: Handle, target: Handle, alpha: float, float64: bool, check: bool
    ) -> None: ...

    def put_rows(self, out: Array, places: Handle, source: Array) -> None:
        """Copies the rows of `source`, in C order, to those places that `out` has."""

    # ---- A cache ----

    def put_tokens(self, keys: Handle, values: Handle, room: Array, check: bool) -> None:
        """Copies floats to `room[0]` and `room[1]`. One that is not finite is a fault."""

    def centre_tiles(
        self, tokens: Handle, peak_bits: int, least_exponent: int, out: Array, centres: Array
    ) -> None:
        """As _ops/attention/tiles.py does on the CPU."""
