"""Views other libraries' arrays as NumPy's, or on a GPU CuPy's, and gives results back in kind."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from floatx._base.arrays import Array, native
from floatx._base.backend import GpuBackend
from floatx._base.dtypes import FLOATS, DType, dtype_name

from . import dlpack

_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory
_DLPACK_CUDA_DEVICES = (2, 13)  # ordinary and managed memory
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_DLPACK_BYTES = {
    (10, 8, 1): "float8_e4m3fn",
    (11, 8, 1): "float8_e4m3fnuz",
    (12, 8, 1): "float8_e5m2",
    (13, 8, 1): "float8_e5m2fnuz",
    (14, 8, 1): "float8_e8m0fnu",
    (17, 4, 2): "uint8",  # two FP4 to a byte
}


_HOST_TYPES = (np.ndarray, np.generic)


@functools.cache
def cuda() -> GpuBackend:
    """The CUDA back end. Importing it imports CuPy."""
    from floatx import cuda

    return cuda


def on_host(array: Array) -> bool:
    return isinstance(array, _HOST_TYPES)


def gpu_of(value: Any) -> int | None:
    """The number of the CUDA device that holds an array of any library, or None."""
    if on_host(value):
        return None
    if is_torch(value):
        return value.device.index if value.is_cuda else None
    if _is_cupy(value):
        return value.data.device_id
    if not hasattr(value, "__dlpack_device__"):
        return None
    device_type, number = value.__dlpack_device__()
    return number if device_type in _DLPACK_CUDA_DEVICES else None


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any, name: str) -> Array:
    """`value` as an array, sharing its memory if it has any. `name` is for errors."""
    if type(value) is np.ndarray:
        return value
    if is_torch(value) and (value.is_cpu or value.is_cuda):
        return _from_torch(value, name)
    if _is_cupy(value):
        return value
    if hasattr(value, "mask") and isinstance(value, np.ndarray):
        raise TypeError(f"{name} is a masked array; fill it first, as floatx would ignore the mask")
    if isinstance(value, (np.ndarray, np.generic, list, tuple, range, int, float)):
        try:
            return np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} does not make an array: {error}") from None
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value, name)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        raise TypeError(
            f"{name} must be an array or a buffer, not {type(value).__name__}"
        ) from None


def plain_view(value: Any) -> Array | None:
    """A quicker `as_array`, for NumPy's arrays and the CPU tensors that convert as they are."""
    if value is None or type(value) is np.ndarray:
        return value
    try:
        return value.numpy() if is_torch(value) else None
    except (TypeError, RuntimeError):
        return None


def empty_model(value: Any) -> Any:
    """A model for `like` that keeps neither the memory nor the gradients of `value` alive."""
    return value.new_empty(0, dtype=sys.modules["torch"].uint8) if is_torch(value) else None


def like(model: object, array: Array) -> Any:
    """`array` as a PyTorch tensor if `model` is one, and otherwise as it is."""
    if not is_torch(model):
        return array
    torch = sys.modules["torch"]
    name = dtype_name(array.dtype)
    if not on_host(array):
        if min(array.strides, default=0) < 0:
            raise ValueError("PyTorch cannot view an array whose rows run backwards")
        with cuda().exchange.running_on(gpu_of(array), for_torch=True):
            if name not in FLOATS:
                return torch.from_dlpack(array)
            return torch.from_dlpack(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    if name not in FLOATS or name == "float32":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))


def exposed(model: object, array: Array) -> Any:
    """`like`, for an array that we keep: a view of it, or a copy where PyTorch has no such view."""
    if not on_host(array):
        return like(model, array)
    if model is None:
        return array.view()
    viewable = array.flags.writeable and all(
        s >= 0 and not s % array.itemsize for s in array.strides
    )
    return like(model, native(array) if viewable else native(array.copy()))


def contiguous(array: Array) -> Array:
    """`array` in C order and this machine's byte order, and on a GPU aligned too.

    It is a copy only if need be.
    """
    if on_host(array):
        return native(array if array.flags.c_contiguous else array.copy())
    return cuda().namespace.contiguous(array)


def is_contiguous(array: Array) -> bool:
    """Whether `contiguous` would return `array` itself."""
    in_order = array.flags.c_contiguous and array.dtype.isnative
    return in_order and (on_host(array) or cuda().namespace.is_aligned(array))


def require_writable(array: Array, name: str) -> None:
    if not (array.flags.writeable if on_host(array) else cuda().exchange.is_writable(array)):
        raise ValueError(f"{name} is read-only")
    if 0 in array.strides and array.size:
        sizes = zip(array.shape, array.strides, strict=True)
        if any(size > 1 and not stride for size, stride in sizes):
            raise ValueError(f"{name} is broadcast, so its entries share memory")


def _is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def _dtype_named(name: str) -> DType:
    return FLOATS.get(name) or np.dtype(name)


def _from_torch(tensor: Any, name: str) -> Array:
    """Through .numpy() rather than DLPack, as it also stops the storage from being resized."""
    torch = sys.modules["torch"]
    try:
        if tensor.is_cuda:
            return _from_cuda_tensor(tensor.detach().resolve_neg())
        if tensor.dtype is torch.float32 or not tensor.dtype.is_floating_point:
            return tensor.numpy(force=True)
        bits = tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * tensor.element_size()}"))
        return bits.numpy().view(_dtype_of(tensor))
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a kind of tensor that floatx cannot read: {error}") from None


def _from_cuda_tensor(tensor: Any) -> Array:
    """No stream need wait for another, as verbs run on PyTorch's."""
    dtype = _dtype_of(tensor)
    strides = tuple(dtype.itemsize * stride for stride in tensor.stride())
    return cuda().exchange.view_of(
        tensor.data_ptr(), tuple(tensor.shape), strides, dtype, tensor.device.index, tensor
    )


def _dtype_of(tensor: Any) -> DType:
    return _dtype_named(
        str(tensor.dtype).removeprefix("torch.").replace("float4_e2m1fn_x2", "uint8")
    )


def _from_dlpack(value: Any, name: str) -> Array:
    device_type, device = value.__dlpack_device__()
    on_gpu = device_type in _DLPACK_CUDA_DEVICES
    if not on_gpu and device_type not in _DLPACK_HOST_DEVICES:
        raise TypeError(
            f"{name} is on a device that floatx does not support (DLPack {device_type})"
        )
    order = {"stream": cuda().exchange.dlpack_stream(device)} if on_gpu else {}
    try:
        capsule = value.__dlpack__(max_version=(1, 1), **order)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = value.__dlpack__(**order)
    tensor = dlpack.describe(capsule)

    code, bits, lanes = tensor["dtype"]
    if code in _DLPACK_KINDS and lanes == 1 and bits % 8 == 0:
        dtype = _dtype_named(f"{_DLPACK_KINDS[code]}{bits}")
    elif tensor["dtype"] in _DLPACK_BYTES:
        dtype = _dtype_named(_DLPACK_BYTES[tensor["dtype"]])
    else:
        raise TypeError(f"{name} has a dtype that floatx cannot read (DLPack {tensor['dtype']})")
    strides = tensor["strides"] and tuple(dtype.itemsize * s for s in tensor["strides"])
    if on_gpu:
        return cuda().exchange.view_of(
            tensor["address"], tensor["shape"], strides, dtype, device, capsule, tensor["read_only"]
        )
    if 0 in tensor["shape"]:
        return np.empty(tensor["shape"], dtype)

    interface = {
        "version": 3,
        "data": (tensor["address"], tensor["read_only"]),
        "typestr": f"=u{dtype.itemsize}",
        "shape": tensor["shape"],
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=capsule)).view(dtype)
