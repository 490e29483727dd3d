"""Where an array lives, and the back end and library that go with that."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from floatx import _cpu
from floatx._base.arrays import Array
from floatx._base.backend import Backend

from .arrays import contiguous, cuda, gpu_of, on_host

_LITERALS = (int, float, list, tuple, range, np.generic)


def backend_of(array: Array) -> Backend:
    """The module whose kernels can reach `array`."""
    return _cpu if on_host(array) else cuda()


def namespace_of(array: Array) -> Any:
    """The library that makes arrays where `array` lives."""
    return np if on_host(array) else cuda().namespace


def device_of(array: Array) -> str:
    return "cpu" if on_host(array) else f"cuda:{gpu_of(array)}"


def beside(data: Array, array: Array, name: str, given: object = None) -> Array:
    """Checks that the argument `name` lives where `data` does, and returns it.

    If it was `given` as a number or a list, it has no device of its own, and is put there.
    """
    if (on_host(data) and on_host(array)) or gpu_of(data) == gpu_of(array):
        return array
    if isinstance(given, _LITERALS):
        return cuda().exchange.upload(array)
    raise ValueError(
        f"{name} is on {device_of(array)}, but goes with an array on {device_of(data)}; "
        "floatx does not move arrays unasked"
    )


def check_device(device: object) -> str:
    """A `device` argument as `device_of` would name it."""
    name = str(device)
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise ValueError(f'device must be "cpu", "cuda" or such as "cuda:1", not {device!r}')
    return f"cuda:{cuda().exchange.current_device()}" if name == "cuda" else name


def moved(array: Array, device: str, for_torch: bool = False) -> Array:
    """`array` on a checked device. A copy is complete on return."""
    if device_of(array) == device:
        return array
    exchange = cuda().exchange
    array = array if on_host(array) else exchange.download(array)
    if device == "cpu":
        return array
    with exchange.running_on(int(device.removeprefix("cuda:")), for_torch):
        return exchange.upload(array, blocking=True)


def running_beside(array: Array) -> AbstractContextManager[None]:
    """Makes the device of `array` the current one, and if PyTorch owns it, PyTorch's stream."""
    if on_host(array):
        return nullcontext()
    return cuda().exchange.running_on(gpu_of(array), cuda().exchange.is_torchs(array))


def gather(array: Array, index: tuple[Any, ...]) -> Array:
    """`array[index]`, for any dtype on either device."""
    if on_host(array) or all(isinstance(i, (int, slice)) for i in index):
        return array[index]
    return cuda().namespace.gather(array, index)


def converted(array: Array, dtype: Any) -> Array:
    """`array` as a contiguous one of that dtype; a copy only if need be.

    On a GPU, it is not for going from one float type to another, as CuPy flushes subnormals.
    """
    if on_host(array):
        return array.astype(dtype, order="C", copy=False)
    if array.dtype == dtype:
        return contiguous(array)
    return cuda().namespace.aligned(array).astype(dtype, order="C")
