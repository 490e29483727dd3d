"""What a comparison reports."""

from dataclasses import dataclass

from floatx._base.arrays import Shape

from .layers import kind_of, layer_of


@dataclass(frozen=True)
class Difference:
    """How far a tensor of B is from A's."""

    name: str
    shape: Shape
    formats: tuple[str, str]
    relative_error: float
    """The norm of the difference over the norm of A's tensor."""
    rms_error: float
    max_error: float
    weighted_error: float | None
    """As `relative_error`, with each column's squares times its importance, if it has any."""

    @property
    def kind(self) -> str:
        return kind_of(self.name)

    @property
    def layer(self) -> int | None:
        return layer_of(self.name)


@dataclass(frozen=True)
class Kind:
    """The tensors that have one part in each layer, taken as one."""

    name: str
    """With * for the number of a layer or an expert."""
    n_tensors: int
    relative_error: float
    weighted_error: float | None


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found."""

    __module__ = "floatx"

    tensors: tuple[Difference, ...]
    """Worst first: by the weighted error where there is one, and else by the relative error."""
    kinds: tuple[Kind, ...]
    """Worst first, likewise."""
    relative_error: float
    """Of all the tensors taken as one."""
    weighted_error: float | None
    """The root mean square of the tensors' own, each counting by its size. The inputs of different
    layers have no common scale, so their sums are not pooled."""
    unmatched: dict[str, str]
    """Why each other tensor could not be compared."""
    notes: tuple[str, ...]
    """What to know in reading the errors."""

    def __repr__(self) -> str:
        weighted = "" if self.weighted_error is None else f", weighted {self.weighted_error:.3g}"
        return (
            f"<comparison of {len(self.tensors)} tensors, {len(self.unmatched)} unmatched: "
            f"relative error {self.relative_error:.3g}{weighted}>"
        )
