"""The verb that encodes rows into a QArray."""

from typing import Any

from floatx._interop.arrays import on_host, require_writable
from floatx._interop.devices import beside
from floatx._qarray.indices import check_indices, find_rows, places_of
from floatx._qarray.qarray import QArray, as_values, on_device_of, values_of
from floatx._qarray.values import Values
from floatx._registry.formats import Traits

from .in_place import set_in_place
from .rows import can_copy, copied, encoded, row_arrays
from .write import write_rows


@on_device_of("q")
def set_rows(
    q: QArray,
    indices: Any,
    x: Any,
    *,
    threads: int | None = None,
    check: bool = True,
    **options: Any,
) -> None:
    """Encodes `x` into the rows of `q` that `indices` names along axis -2, in place.

    `x` has the shape that `get_rows(q, indices)` would have. Where an index repeats, the last one
    wins. After an error, `q` is as it was; after Ctrl-C, it has all of the new rows or none.

    A QArray that is encoded as `q` would encode it has its bytes copied, unless there are options.

    Scales that belong to single rows are computed and written with them. A scale that serves every
    row along axis -2 is used as it stands. Other scales would tie rows together, and are refused.

    Args:
        threads: The most threads to use; by default `cpu_info().threads`.
        check: False skips the tests of `indices` and `x` on a GPU, where they would synchronise.
        options: Those of `quantize`, such as `alpha` or `importance`, that `q` does not decide.
    """
    _set_rows(values_of(q), indices, x, threads, check, options)


def _set_rows(
    q: Values, indices: Any, x: Any, threads: int | None, check: bool, options: dict[str, Any]
) -> None:
    settable(q.format)
    if q.adjustments:
        raise ValueError("set_rows cannot encode for a checkpoint's own rotation, order or factors")
    indices, shape = check_indices(q.data, q.shape, indices)
    source = as_values(x, "x")
    beside(q.data, source.data, "x")
    if source.shape != (*shape, q.shape[-1]):
        raise ValueError(
            f"x has shape {source.shape}, where indices of shape {indices.shape} into "
            f"{q.shape} need {(*shape, q.shape[-1])}"
        )
    for name in ("block", "scale", "global_scale", "codebook"):
        if options.pop(name, None) is not None:
            raise TypeError(f"set_rows takes no {name}=, as it uses that of q")
    _require_separate_rows(q)
    for name, target in row_arrays(q).items():
        require_writable(target, f"q's {name}")

    is_copy = isinstance(x, QArray) and can_copy(q, source, check, options)
    if not on_host(q.data):
        if not is_copy and set_in_place(q, places_of(indices, q.shape), source, check, options):
            return
        if check:
            find_rows(indices, q.shape, check)
    new = copied(source) if is_copy else encoded(q, indices, source, threads, check, options)
    write_rows(q, indices, new)


def settable(format: Traits) -> Traits:
    if not format.encodes_rows:
        raise ValueError(
            f"floatx cannot encode rows of {format.name}; floatx.formats() tells which"
        )
    return format


def _require_separate_rows(q: Values) -> None:
    if q.scales and not q.owns_scales and q.scales.scale.shape[-2] > 1:
        raise ValueError(
            f"rows of shape {q.shape} with scales in blocks of {q.scales.block} do not stand "
            "alone, as a new scale for one would change others; give each row its own scales, or "
            "all the same"
        )
