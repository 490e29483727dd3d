"""Picks the back end for an array. Back ends share the interface of _cpu.pyi."""

import functools
import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np

from . import _cpu
from ._arrays import Array, contiguous, cuda, gpu_of, is_torch, on_host

Verb = TypeVar("Verb", bound=Callable[..., Any])

_LITERALS = (int, float, list, tuple, range, np.generic)


def backend_of(array: Array) -> ModuleType:
    """The module whose kernels can reach `array`."""
    return _cpu if on_host(array) else cuda()


def namespace_of(array: Array) -> ModuleType:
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


def moved(array: Array, device: str) -> Array:
    """`array` on a checked device. A copy is complete on return."""
    if device_of(array) == device:
        return array
    exchange = cuda().exchange
    array = array if on_host(array) else exchange.download(array)
    if device == "cpu":
        return array
    with exchange.running_on(int(device.removeprefix("cuda:")), for_torch=False):
        return exchange.upload(array, blocking=True)


def gather(array: Array, index: tuple[Any, ...]) -> Array:
    """`array[index]`, for any dtype on either device."""
    if on_host(array) or all(isinstance(i, (int, slice)) for i in index):
        return array[index]
    return cuda().namespace.gather(array, index)


def converted(array: Array, dtype: Any) -> Array:
    """`array` as a contiguous one of that dtype, rounded as by NumPy; a copy only if need be."""
    if on_host(array):
        return array.astype(dtype, order="C", copy=False)
    return contiguous(array) if array.dtype == dtype else cuda().namespace.astype(array, dtype)


def on_device_of(name: str) -> Callable[[Verb], Verb]:
    """Makes a function run on the GPU of its argument `name`, if that is on one."""

    def decorate(verb: Verb) -> Verb:
        position = list(inspect.signature(verb).parameters).index(name)

        @functools.wraps(verb)
        def run(*args: Any, **kwargs: Any) -> Any:
            leader = args[position] if position < len(args) else kwargs.get(name)
            leader = getattr(leader, "_array", leader)  # of a QArray
            if type(leader) is np.ndarray or (gpu := gpu_of(leader)) is None:
                return verb(*args, **kwargs)
            models = (getattr(value, "_model", value) for value in (*args, *kwargs.values()))
            for_torch = any(is_torch(model) and model.is_cuda for model in models)
            with cuda().exchange.running_on(gpu, for_torch):
                return verb(*args, **kwargs)

        return cast(Verb, run)

    return decorate
