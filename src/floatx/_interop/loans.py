"""Memory that a QArray shares with PyTorch's tensors, from one call to the next.

Holding a tensor does not hold its address: `share_memory_` moves the storage, and so does resizing
it. Nor does autograd know of a write that PyTorch did not make.
"""

import operator
import sys
from collections.abc import Callable, Iterable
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

    __slots__ = ("_loans", "_probes", "_readings", "_unlent")

    def __init__(self, aliases: Iterable[Any] = (), own: Iterable[Array] = ()) -> None:
        """floatx's `own` arrays on the host become loans once they are shown as tensors."""
        self._loans: list[_Loan] = []
        self._probes: list[Callable[[], int]] = []
        self._readings: list[int] = []
        self._unlent = tuple(own)
        self._add(aliases)

    def have_moved(self) -> bool:
        return [*map(operator.call, self._probes)] != self._readings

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

    def lend(self, model: Any) -> list[Any]:
        """Makes loans of floatx's own arrays too, and gives the tensors of all."""
        self._add(like(model, a) for a in self._unlent if torch_can_view(a))
        self._unlent = ()
        return [loan.tensor for loan in self._loans]

    def tensor_of(self, array: Array, model: Any) -> Any:
        """`array` as a tensor that moves with its storage and shares its version, or None."""
        self.lend(model)
        size = array.itemsize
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

    def _add(self, aliases: Iterable[Any]) -> None:
        for loan in map(_Loan.of, aliases):
            storage = loan.storage
            probes = [storage.data_ptr, *([storage.nbytes] if storage.resizable() else [])]
            self._loans.append(loan)
            self._probes += probes
            self._readings += [probe() for probe in probes]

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


def joined(many: Iterable[Loans | None], model: Any) -> Loans:
    """Loans that have moved as soon as any of these has, now or once it is lent."""
    return Loans(tensor for loans in many if loans for tensor in loans.lend(model))


def note_write(tensor: Any) -> None:
    """Makes a backward pass that needs the old values raise, as PyTorch's own writes do."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)
