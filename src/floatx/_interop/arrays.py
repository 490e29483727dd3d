"""Views other libraries' arrays as NumPy's, or on a GPU CuPy's, and gives results back in kind."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from floatx._base.arrays import Array, Shape, native
from floatx._base.backend import GpuBackend
from floatx._base.dtypes import FLOATS, OUTPUTS, DType, dtype_name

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
_FLOAT32 = np.dtype(np.float32)
_COMPUTED = frozenset(OUTPUTS)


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
        return value.get_device() if value.is_cuda else None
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
    if is_torch(value):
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
    return _from_buffer(value, name)


def contiguous_floats(value: Any) -> tuple[int | Array, Shape, str] | None:
    """The memory, shape and dtype of a plain array on the host; None for any other argument.

    A tensor gives its address, as making a view of it takes as long as a small product.
    """
    if type(value) is np.ndarray:
        name = dtype_name(value.dtype)
        if name in _COMPUTED and value.ndim and value.flags.c_contiguous and value.dtype.isnative:
            return value, value.shape, name
    elif (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
        try:
            name, shape = _torch_dtypes(value.dtype)[2], value.shape
            if name in _COMPUTED and shape and value.is_cpu and value.is_contiguous():
                is_stored = value.untyped_storage().data_ptr() and not value.is_neg()
                return (value.data_ptr(), shape, name) if is_stored else None
        except (TypeError, RuntimeError):  # sparse and the like
            pass
    return None


def empty_model(value: Any) -> Any:
    """A model for `like` that keeps neither the memory nor the gradients of `value` alive."""
    return value.new_empty(0, dtype=sys.modules["torch"].uint8) if is_torch(value) else None


def like(model: object, array: Array) -> Any:
    """`array` as a PyTorch tensor if `model` is one, and otherwise as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.Tensor):
        return array
    if type(array) is np.ndarray and array.dtype is _FLOAT32:
        return torch.from_numpy(array)
    if not on_host(array):
        return cuda().exchange.as_tensor(array)
    name = dtype_name(array.dtype)
    if name not in FLOATS:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))


def exposed(model: object, array: Array) -> Any:
    """`like`, for an array that we keep: a view of it, or a copy where PyTorch has no such view."""
    if not on_host(array):
        return like(model, array)
    if model is None:
        return array.view()
    return like(model, array if torch_can_view(array) else native(array.copy()))


def torch_can_view(array: Array) -> bool:
    """Of an array on the host."""
    is_plain = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    return is_plain and all(s >= 0 and not s % array.itemsize for s in array.strides)


def address_of(array: Array) -> int:
    return array.ctypes.data if on_host(array) else cuda().namespace.address(array)


def view_at(
    address: int,
    shape: Shape,
    strides: Shape | None,
    dtype: DType,
    gpu: int | None,
    owner: object,
    read_only: bool = False,
) -> Array:
    """Another library's memory, which lasts as long as `owner`. Strides count bytes."""
    if gpu is not None:
        return cuda().exchange.view_of(address, shape, strides, dtype, gpu, owner, read_only)
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, read_only),
        "typestr": f"=u{dtype.itemsize}",
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def contiguous(array: Array) -> Array:
    """`array` in C order and this machine's byte order, and on a GPU aligned too.

    It is a copy only if need be.
    """
    if on_host(array):
        return native(array if array.flags.c_contiguous else array.copy())
    return cuda().namespace.contiguous(array)


def is_aligned(array: Array) -> bool:
    """Whether kernels can load its items: on the host they need only this machine's byte order."""
    return array.dtype.isnative and (on_host(array) or cuda().namespace.is_aligned(array))


def is_contiguous(array: Array) -> bool:
    """Whether `contiguous` would return `array` itself."""
    return array.flags.c_contiguous and is_aligned(array)


def require_writable(array: Array, name: str) -> None:
    if not (array.flags.writeable if on_host(array) else cuda().exchange.is_writable(array)):
        raise ValueError(f"{name} is read-only, or floatx could only get a copy of it")
    if 0 in array.strides and array.size:
        sizes = zip(array.shape, array.strides, strict=True)
        if any(size > 1 and not stride for size, stride in sizes):
            raise ValueError(f"{name} is broadcast, so its entries share memory")


def _is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def _dtype_named(name: str) -> DType:
    return FLOATS.get(name) or np.dtype(name)


def _from_buffer(value: Any, name: str) -> Array:
    try:
        buffer = memoryview(value)
    except TypeError:
        raise TypeError(
            f"{name} must be an array or a buffer, not {type(value).__name__}"
        ) from None
    try:
        array = np.asarray(buffer)
    except ValueError:
        raise TypeError(f"{name} is a buffer of format {buffer.format!r}, not of numbers") from None
    return array.view(np.uint8) if array.dtype == "S1" else array


def _is_freed(tensor: Any) -> bool:
    """As sharded training leaves a parameter between uses, or as `functionalize` passes an
    argument, with a size but no address. `numpy` would give stray bytes."""
    return not tensor.untyped_storage().data_ptr() and tensor.numel() > 0


def _from_torch(tensor: Any, name: str) -> Array:
    """Through .numpy() rather than DLPack, as it also stops the storage from being resized."""
    is_cpu = tensor.is_cpu
    if not (is_cpu or tensor.is_cuda):
        raise TypeError(f"{name} is on the device {tensor.device}, which floatx cannot read")
    try:
        if _is_freed(tensor):
            raise ValueError(f"{name} is a tensor whose storage has been freed")
        if not is_cpu:
            return _from_cuda_tensor(tensor.detach().resolve_neg())
        bits, dtype, _ = _torch_dtypes(tensor.dtype)
        if bits is None:
            return tensor.numpy(force=True)
        return (tensor.resolve_neg() if tensor.is_neg() else tensor).view(bits).numpy().view(dtype)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a kind of tensor that floatx cannot read: {error}") from None


def _from_cuda_tensor(tensor: Any) -> Array:
    """No stream need wait for another, as verbs run on PyTorch's."""
    dtype = _torch_dtypes(tensor.dtype)[1]
    strides = tuple(dtype.itemsize * stride for stride in tensor.stride())
    return view_at(
        tensor.data_ptr(), tuple(tensor.shape), strides, dtype, tensor.get_device(), tensor
    )


@functools.cache
def _torch_dtypes(dtype: Any) -> tuple[Any, DType, str]:
    """The integers to view it as, or None if `numpy` takes it as it is; NumPy's own; its name."""
    name = str(dtype).removeprefix("torch.")
    is_exotic = name.startswith(("bfloat", "float8", "float4"))
    bits = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}") if is_exotic else None
    return bits, _dtype_named(name.replace("float4_e2m1fn_x2", "uint8")), name


def _from_dlpack(value: Any, name: str) -> Array:
    device_type, device = value.__dlpack_device__()
    on_gpu = device_type in _DLPACK_CUDA_DEVICES
    if not on_gpu and device_type not in _DLPACK_HOST_DEVICES:
        raise TypeError(
            f"{name} is on a device that floatx does not support (DLPack {device_type})"
        )
    order = {"stream": cuda().exchange.dlpack_stream(device)} if on_gpu else {}
    # Not every producer says that it has made a copy, but two copies cannot lie at one address.
    capsule, again = _exported(value, order), _exported(value, order)
    tensor = dlpack.describe(capsule)
    read_only = tensor["read_only"] or dlpack.describe(again)["address"] != tensor["address"]

    code, bits, lanes = tensor["dtype"]
    if code in _DLPACK_KINDS and lanes == 1 and bits % 8 == 0:
        dtype = _dtype_named(f"{_DLPACK_KINDS[code]}{bits}")
    elif tensor["dtype"] in _DLPACK_BYTES:
        dtype = _dtype_named(_DLPACK_BYTES[tensor["dtype"]])
    else:
        raise TypeError(f"{name} has a dtype that floatx cannot read (DLPack {tensor['dtype']})")
    strides = tensor["strides"] and tuple(dtype.itemsize * s for s in tensor["strides"])
    gpu = device if on_gpu else None
    return view_at(tensor["address"], tensor["shape"], strides, dtype, gpu, capsule, read_only)


def _exported(value: Any, order: dict[str, int]) -> Any:
    try:
        return value.__dlpack__(max_version=(1, 1), **order)
    except TypeError:  # a producer from before DLPack 1.0
        return value.__dlpack__(**order)
