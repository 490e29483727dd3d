"""Arrays on their way in and out, and the device and stream on which a verb runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from floatx._base.arrays import Array, Shape, native
from floatx._base.dtypes import DType, dtype_name

from .namespace import contiguous, is_aligned

_LEGACY_STREAM = 1  # DLPack's number for stream 0


class _ReadOnlyMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """CuPy's arrays have no flag for this."""


class _TorchMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    storage: Any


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
    if hasattr(owner, "data_ptr"):
        return cupy.ndarray(shape, dtype, _torch_pointer(start, 0, owner, device), strides)
    kind = _ReadOnlyMemory if read_only else cupy.cuda.UnownedMemory
    pointer = cupy.cuda.MemoryPointer(kind(start, 0, owner, device), 0)
    return cupy.ndarray(shape, dtype, pointer, strides)


def is_torchs(array: Any) -> bool:
    return isinstance(array.data.mem, _TorchMemory)


def is_cupys(value: Any) -> bool:
    """Whether it is an array whose memory, once freed, CuPy will use again on its own stream."""
    return isinstance(value, cupy.ndarray) and not isinstance(
        value.data.mem, cupy.cuda.UnownedMemory
    )


def as_tensor(array: Any) -> Any:
    """PyTorch's memory keeps its storage, without which `record_stream` would do nothing."""
    torch, size = sys.modules["torch"], array.itemsize
    if min(array.strides, default=0) < 0:
        raise ValueError("PyTorch cannot view an array whose rows run backwards")
    dtype = getattr(torch, dtype_name(array.dtype))
    if is_torchs(array) and is_aligned(array):
        storage, strides = array.data.mem.storage, [stride // size for stride in array.strides]
        offset = (array.data.ptr - storage.data_ptr()) // size if array.size else 0
        tensor = torch.empty(0, dtype=dtype, device=storage.device)
        return tensor.set_(storage, offset, array.shape, strides)
    with running_on(array.data.device_id, for_torch=True):
        return torch.from_dlpack(array.view(f"i{size}")).view(dtype)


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
    else:  # `asarray` would leave pinned memory of up to twice the size in CuPy's pool
        uploaded = cupy.empty(bits.shape, bits.dtype)
        uploaded.set(bits)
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
def running_on(device: int, for_torch: bool, has_cupys: bool = False) -> Iterator[None]:
    """For PyTorch, its current stream and its allocator stand in for CuPy's.

    Its tensors are then safe to use and to free at once, and its CUDA graphs own their memory.
    If the work `has_cupys` memory too, it follows CuPy's stream so far, and precedes the rest.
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
        must_order = has_cupys and previous.ptr != handle and not stream.is_capturing()
        if must_order:
            stream.wait_event(previous.record())
        try:
            with stream, cupy.cuda.using_allocator(_torch_memory):
                yield
        finally:
            if must_order:
                previous.wait_event(stream.record())
            previous.use()  # leaving a `with` forgets a stream that the caller chose by `use`


def _torch_memory(size: int) -> Any:
    torch, device = sys.modules["torch"], cupy.cuda.Device().id
    owner = torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")
    return _torch_pointer(owner.data_ptr(), size, owner, device)


def _torch_pointer(start: int, size: int, owner: Any, device: int) -> Any:
    """`owner` is a tensor or a storage."""
    memory = _TorchMemory(start, size, owner, device)
    memory.storage = owner.untyped_storage() if hasattr(owner, "untyped_storage") else owner
    return cupy.cuda.MemoryPointer(memory, 0)


def current_device() -> int:
    return cupy.cuda.Device().id
