"""Arrays on their way in and out, and the device and stream on which a verb runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from floatx._base.arrays import Array, Shape, native
from floatx._base.dtypes import DType

from .namespace import contiguous

_LEGACY_STREAM = 1  # DLPack's number for stream 0


class _ReadOnlyMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """CuPy's arrays have no flag for this."""


def view_of(
    start: int,
    shape: Shape,
    strides: Shape | None,
    dtype: DType,
    device: int,
    owner: object,
    read_only: bool = False,
) -> Array:
    """Another library's memory, which lasts as long as `owner`. Strides count bytes."""
    kind = _ReadOnlyMemory if read_only else cupy.cuda.UnownedMemory
    pointer = cupy.cuda.MemoryPointer(kind(start, 0, owner, device), 0)
    return cupy.ndarray(shape, dtype, pointer, strides)


def is_writable(array: Any) -> bool:
    return not isinstance(array.data.mem, _ReadOnlyMemory)


def dlpack_stream(device: int) -> int:
    """The stream that a producer's work must precede."""
    return cupy.cuda.get_current_stream(device).ptr or _LEGACY_STREAM


def upload(array: Array, blocking: bool = False) -> Array:
    """A copy on the current device. Only with `blocking` may other streams use it at once."""
    bits = native(np.asarray(array, order="C")).view(f"u{array.itemsize}")
    if bits.size == 1:  # by a kernel, which a CUDA graph can replay
        uploaded = cupy.full(bits.shape, bits.ravel()[0], bits.dtype)
    else:
        uploaded = cupy.asarray(bits)
    if blocking:
        cupy.cuda.get_current_stream().synchronize()
    return uploaded.view(array.dtype.type)


def download(array: Any) -> Array:
    """It waits for the whole device, as a stream that is not CuPy's may still be writing."""
    with array.device as device:
        device.synchronize()
        packed: Any = contiguous(array)
        return np.asarray(packed.view(f"u{array.itemsize}").get()).view(array.dtype)


@contextmanager
def running_on(device: int, for_torch: bool) -> Iterator[None]:
    """For PyTorch, its current stream and its allocator stand in for CuPy's.

    Its tensors are then safe to use and to free at once, and its CUDA graphs own their memory.
    """
    with cupy.cuda.Device(device):
        if not for_torch:
            yield
            return
        handle = sys.modules["torch"].cuda.current_stream(device).cuda_stream
        stream = cupy.cuda.Stream.from_external(
            SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        )
        previous = cupy.cuda.get_current_stream()
        try:
            with stream, cupy.cuda.using_allocator(_torch_memory):
                yield
        finally:
            previous.use()  # leaving a `with` forgets a stream that the caller chose by `use`


def _torch_memory(size: int) -> Any:
    torch, device = sys.modules["torch"], cupy.cuda.Device().id
    owner = torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")
    return cupy.cuda.MemoryPointer(
        cupy.cuda.UnownedMemory(owner.data_ptr(), size, owner, device), 0
    )


def current_device() -> int:
    return cupy.cuda.Device().id
