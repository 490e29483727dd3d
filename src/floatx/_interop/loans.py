"""Memory that a QArray shares with PyTorch's tensors, from one call to the next.

Holding a tensor does not hold its address: `share_memory_` moves the storage, and so does resizing
it. Nor does autograd know of a write that PyTorch did not make.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from floatx._base.arrays import Array
from floatx._base.dtypes import dtype_name

from .arrays import address_of, gpu_of, is_torch, like, torch_can_view, view_at


class _Loan(NamedTuple):
    tensor: Any
    """An alias that nobody else has, and so nobody can give another storage."""
    storage: Any
    start: int
    """The storage's address when the loan was made; likewise `nbytes`."""
    nbytes: int

    @classmethod
    def of(cls, tensor: Any) -> "_Loan":
        storage = tensor.untyped_storage()
        return cls(tensor, storage, storage.data_ptr(), storage.nbytes())


class Loans:
    """Those of one QArray, which its views share."""

    __slots__ = ("_loans", "_unlent")

    def __init__(self, aliases: Iterable[Any] = (), own: Iterable[Array] = ()) -> None:
        """floatx's `own` arrays on the host become loans once they are shown as tensors."""
        self._loans, self._unlent = [_Loan.of(tensor) for tensor in aliases], tuple(own)

    def have_moved(self) -> bool:
        for _, storage, start, nbytes in self._loans:
            if storage.data_ptr() != start or storage.nbytes() < nbytes:
                return True
        return False

    def renewed(self) -> "Loans":
        for _, storage, _, nbytes in self._loans:
            if storage.nbytes() < nbytes:
                raise ValueError(
                    f"the storage of a tensor in this QArray has shrunk from {nbytes} bytes "
                    f"to {storage.nbytes()}"
                )
        return Loans(loan.tensor for loan in self._loans)

    def followed(self, array: Array) -> Array:
        """`array` where its storage is now."""
        for loan, offset in self._holding(array):
            address, storage = loan.storage.data_ptr() + offset, loan.storage
            return view_at(address, array.shape, array.strides, array.dtype, gpu_of(array), storage)
        return array

    def tensor_of(self, array: Array, model: Any) -> Any:
        """`array` as a tensor that moves with its storage and shares its version, or None."""
        self._loans += [_Loan.of(like(model, a)) for a in self._unlent if torch_can_view(a)]
        self._unlent, size = (), array.itemsize
        for loan, offset in self._holding(array):
            if loan.tensor.element_size() == size and min(array.strides, default=0) >= 0:
                tensor = loan.tensor.view(getattr(sys.modules["torch"], dtype_name(array.dtype)))
                strides = [stride // size for stride in array.strides]
                return tensor.as_strided(array.shape, strides, offset // size).detach()
        return None

    def note_writes(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            for loan, _ in self._holding(array):
                note_write(loan.tensor)

    def _holding(self, array: Array) -> list[tuple[_Loan, int]]:
        """The loans that `array` is a view of, each with its offset in bytes."""
        if not (self._loans and array.size):
            return []
        address = address_of(array)
        return [(x, address - x.start) for x in self._loans if 0 <= address - x.start < x.nbytes]


def borrow(*arguments: Any) -> Loans | None:
    """Of those that are tensors. A lazily negated one has been copied."""
    aliases = [a.detach() for a in arguments if is_torch(a) and not a.is_neg()]
    return Loans(aliases) if aliases else None


def note_write(tensor: Any) -> None:
    """Makes a backward pass that needs the old values raise, as PyTorch's own writes do."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)
