"""Memory that a QArray shares with a PyTorch tensor, from one call to the next.

Holding a tensor does not hold its address: `share_memory_` moves the storage, and so does resizing
it. Nor does autograd know of a write that PyTorch did not make.
"""

import sys
from typing import Any

from floatx._base.arrays import Array
from floatx._base.dtypes import dtype_name

from .arrays import address_of, gpu_of, is_torch, view_at


class Loan:
    """A tensor's storage, and where that lay when the loan was made."""

    __slots__ = ("_nbytes", "_start", "_storage", "_tensor")

    def __init__(self, tensor: Any) -> None:
        """Nobody else may have `tensor`, or they could give it another storage."""
        self._tensor, self._storage = tensor, tensor.untyped_storage()
        self._start, self._nbytes = self._storage.data_ptr(), self._storage.nbytes()

    def has_moved(self) -> bool:
        return self._storage.data_ptr() != self._start or self._storage.nbytes() < self._nbytes

    def holds(self, array: Array) -> bool:
        """Whether `array` is a view of the memory that was lent."""
        return 0 <= address_of(array) - self._start < self._nbytes and array.size > 0

    def renewed(self) -> "Loan":
        if (nbytes := self._storage.nbytes()) < self._nbytes:
            raise ValueError(
                f"the storage of a tensor in this QArray has shrunk from {self._nbytes} bytes "
                f"to {nbytes}"
            )
        return Loan(self._tensor)

    def followed(self, array: Array) -> Array:
        """A view that this loan holds, where the storage is now."""
        address = address_of(array) - self._start + self._storage.data_ptr()
        return view_at(
            address, array.shape, array.strides, array.dtype, gpu_of(array), self._storage
        )

    def tensor_of(self, array: Array) -> Any:
        """`array` as a view of the tensor, which moves with it and shares its version; or None."""
        size = self._tensor.element_size()
        if array.itemsize != size or min(array.strides, default=0) < 0 or not self.holds(array):
            return None
        tensor = self._tensor.view(getattr(sys.modules["torch"], dtype_name(array.dtype)))
        strides = [stride // size for stride in array.strides]
        first = (address_of(array) - self._start) // size
        return tensor.as_strided(array.shape, strides, first).detach()

    def note_write(self) -> None:
        note_write(self._tensor)


def borrow(*arguments: Any) -> tuple[Loan, ...]:
    """A loan for each that is a tensor, unless floatx had to copy it."""
    return tuple(Loan(a.detach()) for a in arguments if is_torch(a) and not a.is_neg())


def note_write(tensor: Any) -> None:
    """Makes a backward pass that needs the old values raise, as PyTorch's own writes do."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)
