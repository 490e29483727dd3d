"""Views other libraries' arrays as NumPy's, and gives results back in kind."""

import sys
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from . import _dlpack
from ._dtypes import FLOATS, DType, dtype_name

Array: TypeAlias = np.ndarray[Any, Any]

_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_DLPACK_BYTES = {
    (10, 8, 1): "float8_e4m3fn",
    (11, 8, 1): "float8_e4m3fnuz",
    (12, 8, 1): "float8_e5m2",
    (13, 8, 1): "float8_e5m2fnuz",
    (14, 8, 1): "float8_e8m0fnu",
    (17, 4, 2): "uint8",  # two FP4 to a byte
}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any, name: str) -> Array:
    """`value` as an array, sharing its memory if it has any. `name` is for errors."""
    if type(value) is np.ndarray:
        return value
    if is_torch(value) and value.is_cpu:
        return _from_torch(value, name)
    if hasattr(value, "mask") and isinstance(value, np.ndarray):
        raise TypeError(f"{name} is a masked array; fill it first, as floatx would ignore the mask")
    if isinstance(value, (np.ndarray, np.generic, list, tuple, range, int, float)):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value, name)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        raise TypeError(
            f"{name} must be an array or a buffer, not {type(value).__name__}"
        ) from None


def like(model: object, array: Array) -> Any:
    """`array` as a PyTorch tensor if `model` is one, and otherwise as it is."""
    if not is_torch(model):
        return array
    torch = sys.modules["torch"]
    name = dtype_name(array.dtype)
    if name not in FLOATS or name == "float32":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))


def native(array: Array) -> Array:
    """`array` in this machine's byte order; a copy only if need be."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def contiguous(array: Array) -> Array:
    """`array` in C order and this machine's byte order; a copy only if need be."""
    return native(array if array.flags.c_contiguous else array.copy())


def has_contiguous_rows(array: Array) -> bool:
    """Whether kernels can read `array` where it lies."""
    in_order = array.ndim == 0 or array.shape[-1] < 2 or array.strides[-1] == array.itemsize
    return in_order and array.dtype.isnative


def _dtype_named(name: str) -> DType:
    return FLOATS.get(name) or np.dtype(name)


def _from_torch(tensor: Any, name: str) -> Array:
    """Through .numpy() rather than DLPack, as it also stops the storage from being resized."""
    torch = sys.modules["torch"]
    try:
        if tensor.dtype is torch.float32 or not tensor.dtype.is_floating_point:
            return tensor.numpy(force=True)
        dtype = str(tensor.dtype).removeprefix("torch.").replace("float4_e2m1fn_x2", "uint8")
        bits = tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * tensor.element_size()}"))
        return bits.numpy().view(_dtype_named(dtype))
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a kind of tensor that floatx cannot read: {error}") from None


def _from_dlpack(value: Any, name: str) -> Array:
    device_type, _ = value.__dlpack_device__()
    if device_type not in _DLPACK_HOST_DEVICES:
        raise TypeError(
            f"{name} is on a device that floatx does not support (DLPack {device_type})"
        )
    try:
        capsule = value.__dlpack__(max_version=(1, 1))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = value.__dlpack__()
    tensor = _dlpack.describe(capsule)

    code, bits, lanes = tensor["dtype"]
    if code in _DLPACK_KINDS and lanes == 1 and bits % 8 == 0:
        dtype = _dtype_named(f"{_DLPACK_KINDS[code]}{bits}")
    elif tensor["dtype"] in _DLPACK_BYTES:
        dtype = _dtype_named(_DLPACK_BYTES[tensor["dtype"]])
    else:
        raise TypeError(f"{name} has a dtype that floatx cannot read (DLPack {tensor['dtype']})")
    if 0 in tensor["shape"]:
        return np.empty(tensor["shape"], dtype)

    interface = {
        "version": 3,
        "data": (tensor["address"], tensor["read_only"]),
        "typestr": f"=u{dtype.itemsize}",
        "shape": tensor["shape"],
        "strides": tensor["strides"] and tuple(dtype.itemsize * s for s in tensor["strides"]),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=capsule)).view(dtype)
