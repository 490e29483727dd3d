"""What a conversion reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Summary:
    """What `convert` wrote, or with `dry_run` would write."""

    __module__ = "floatx"

    files: dict[str, int]
    """The size of each file, in the order in which they appear."""
    tensors: dict[tuple[str, str], int]
    """How many tensors go from each format to each other."""
    dropped: tuple[str, ...]
    """Tensors that have no part in the result, such as activation scales."""
    left_out: tuple[str, ...]
    """Files of the source's folder that are not passed on, such as other copies of the weights."""
    fallbacks: dict[str, str]
    """Why each of these tensors is not encoded as asked."""
    notes: tuple[str, ...]
    """What to know of the result, such as other programs' faults in loading it."""
    source_nbytes: int
    n_values: int
    errors: dict[str, float]
    """The relative RMS error of each tensor that was encoded, worst first. A dry run has none."""
    relative_error: float
    """Of all those taken as one."""
    formats: dict[str, str] = field(default_factory=dict)
    """That of each tensor, by its new name."""

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())
