"""The public face of a `History`: it checks arguments, and moves on only once a step is whole."""

import functools
import operator
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np

from floatx import _cpu
from floatx._base.arrays import Array, Shape, native
from floatx._base.backend import Fault
from floatx._interop.arrays import (
    as_array,
    contiguous_floats,
    cuda,
    empty_model,
    gpu_of,
    like,
    on_host,
)
from floatx._interop.devices import beside, device_of, moved, namespace_of
from floatx._interop.runtime import thread_count
from floatx._ops.linear.product import widened
from floatx._qarray.indices import as_integers, check_range
from floatx._qarray.qarray import Verb, as_floats, model_of, on_device_of, running_with
from floatx._qarray.storage import check_shape
from floatx._qarray.values import handle_of

from .history import History, Policy, page_tiles
from .tiles import check_format
from .verb import attend, check_query, check_scoring, finish

SINKS = 4
_HEAD_STEP = 32
_APPEND_STEP = 1024  # tokens, which bounds the memory that packing takes


def _on_own_device(method: Verb) -> Verb:
    @functools.wraps(method)
    def run(self: "KVCache", *args: Any, **kwargs: Any) -> Any:
        if type(self._history.exact) is np.ndarray:
            return method(self, *args, **kwargs)
        with _running(self._history, self._model, *args, *kwargs.values()):
            return method(self, *args, **kwargs)

    return cast(Verb, run)


def _running(history: History, model: Any, *arguments: Any) -> AbstractContextManager[None]:
    """A cache for CuPy that has grown in a call with tensors holds PyTorch's memory, and so stays
    on PyTorch's stream."""
    exchange, arrays = cuda().exchange, [history.exact, *(k.centres for k, _ in history.pages)]
    if model is None and any(map(exchange.is_torchs, arrays)):
        return exchange.running_on(gpu_of(history.exact), for_torch=True, has_cupys=True)
    return running_with(*arrays, model, *arguments)


class KVCache:
    """One layer's keys and values, packed. It grows as needed.

    The first and the most recent tokens stay exact, in the dtype in which they came. The rest are
    packed in tiles of 128 tokens, each less its own mean.

    Args:
        leading_shape: `(..., kv_heads)`.
        head_size: A multiple of 32.
        format: A name from `formats()` that lists "set_rows", or a float type of 16 or 32 bits.
        value_format: That of the values, if it is not `format`.
        sinks: How many of the first tokens stay exact.
        recent: How many of the last tokens do, at the least.
        window: A query sees only this many tokens, its own included. Older ones are freed.
        like: An array. The cache lives on its device, and gives results of its kind.
    """

    __module__ = "floatx"
    __slots__ = ("_history", "_model")

    @on_device_of("like")
    def __init__(
        self,
        leading_shape: Any,
        head_size: int,
        format: Any = "tcq3",
        *,
        value_format: Any = None,
        sinks: int = SINKS,
        recent: int = 32,
        window: int | None = None,
        like: Any = None,
    ) -> None:
        leading = check_shape(leading_shape)
        if not leading or 0 in leading:
            raise ValueError(f"leading_shape must be (..., kv_heads) with no 0, not {leading}")
        if _count(head_size, "head_size", 1) % _HEAD_STEP:
            raise ValueError(f"head_size must be a multiple of {_HEAD_STEP}, not {head_size}")
        xp = np if like is None else namespace_of(as_array(like, "like"))
        of_keys = of_values = check_format(format, "format", xp is np)
        if value_format is not None:
            of_values = check_format(value_format, "value_format", xp is np)
        window = None if window is None else _count(window, "window", 1)
        policy = Policy(
            (of_keys, of_values),
            _count(sinks, "sinks"),
            _count(recent, "recent"),
            window,
            page_tiles(xp is np, window),
        )
        self._history = History(policy, xp.empty((2, *leading, 0, head_size), np.float32))
        self._model = empty_model(like)

    def __len__(self) -> int:
        """The number of tokens, with those that have left the window."""
        return self._history.length

    @property
    def shape(self) -> Shape:
        """`(..., kv_heads, len(self), head_size)`"""
        _, *leading, _, size = self._history.exact.shape
        return (*leading, self._history.length, size)

    @property
    def nbytes(self) -> int:
        """All the memory of the keys and values: codes, scales, means and exact tokens."""
        return self._history.nbytes

    @_on_own_device
    def append(
        self, keys: Any, values: Any, *, threads: int | None = None, check: bool = True
    ) -> None:
        """Adds finite floats of shape `[..., kv_heads, n, head_size]`.

        The contents do not depend on how the tokens are shared among calls. After an error or
        Ctrl-C, the cache has none of them. `check=False` skips the test that they are finite
        on a GPU, where it would synchronise.
        """
        history, threads = self._history.within_window(), thread_count(threads)
        k, v, length = contiguous_floats(keys), contiguous_floats(values), history.length
        is_here = type(history.exact) is np.ndarray
        if (
            is_here
            and k
            and v
            and (n := _cpu.put_tokens(history.exact, history.slot(length), k, v))
        ):
            self._history = history.settled(length + n, threads)
        else:
            self._history = _appended(history, keys, values, threads, check)

    @_on_own_device
    def attend(
        self,
        query: Any,
        *,
        mask: Any = None,
        causal: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        return_lse: bool = False,
        dtype: Any = None,
        out: Any = None,
        threads: int | None = None,
    ) -> Any:
        """`attention` on the cache's keys and values. `mask` covers all `len(self)` tokens."""
        history, shape = self._history, self.shape
        queries, scoring = (
            check_query(query, history.exact, shape),
            check_scoring(causal, scale, softcap, shape[-1]),
        )
        if causal and not history.holds_window_of(history.length - queries.shape[-2] + 1):
            raise ValueError(
                f"the first of {queries.shape[-2]} queries would see tokens that have left the "
                "window; attend to no more than the last append brought"
            )
        output, lse = attend(queries, history.context(), mask, scoring, dtype, out, [], threads)
        model = model_of(query)
        return finish(output, lse if return_lse else None, self._model if model is None else model)

    @_on_own_device
    def dequantize(self) -> tuple[Any, Any]:
        """The keys and values that `attend` sees, as float32: all, or the last `window`."""
        history = self._history
        return like(self._model, history.decoded(0)), like(self._model, history.decoded(1))

    @_on_own_device
    def crop(self, n: int) -> None:
        """Keeps the first `n` tokens.

        Cutting the recent tokens, up to 128 of them, is as if they had never come. A cut through a
        packed tile decodes the rest of it, which is later packed again.
        """
        history, n = self._history, _count(n, "n")
        if n == 0:
            self._history = History(history.policy, history.exact[..., :0, :].copy())
        elif n < history.length:
            if not history.holds_window_of(n):
                raise ValueError(f"n is {n}, and tokens that it would see have left the window")
            self._history = history.cropped(n)

    @_on_own_device
    def select(self, indices: Any) -> None:
        """Keeps those entries of the first axis, in that order. They may repeat."""
        history = self._history
        chosen = as_integers(history.exact, indices, "indices")
        if chosen.ndim != 1 or not chosen.size:
            raise ValueError(f"indices must have one axis and an entry, not shape {chosen.shape}")
        check_range(chosen, history.exact.shape[1], things="entries")
        self._history = history.selected(chosen.astype(np.intp))

    @_on_own_device
    def __copy__(self) -> "KVCache":
        """It shares the packed tiles, which never change."""
        history = self._history._replace(exact=self._history.exact.copy())
        return _holding(type(self), history, self._model)

    def __deepcopy__(self, memo: Any) -> "KVCache":
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # CuPy would neither wait for PyTorch's stream, nor put arrays back on their device.
        if (device := device_of(self._history.exact)) == "cpu":
            return super().__reduce_ex__(protocol)
        return _holding, (type(self), self._history.moved_to("cpu"), self._model, device)

    def __repr__(self) -> str:
        keys, values = (format.name for format in self._history.policy.formats)
        return f"KVCache({keys!r}, {values!r}, shape={self.shape}, nbytes={self.nbytes})"


def _holding(kind: type[KVCache], history: History, model: Any, device: str = "") -> KVCache:
    cache = object.__new__(kind)
    cache._history, cache._model = history.moved_to(device) if device else history, model
    return cache


def _appended(history: History, keys: Any, values: Any, threads: int, check: bool) -> History:
    """All that the CPU's short cut leaves, the errors included."""
    held = history.exact
    k, v = _tokens(keys, "keys", held, threads), _tokens(values, "values", held, threads)
    if k.shape != v.shape:
        raise ValueError(f"values has shape {v.shape}, but keys has {k.shape}")
    dtype = k.dtype if k.dtype == v.dtype else np.dtype(np.float32)
    for first in range(0, k.shape[-2], _APPEND_STEP):
        n = min(k.shape[-2] - first, _APPEND_STEP)
        history = history.with_room(n, dtype)
        slot = history.slot(history.length)
        room = history.exact[..., slot : slot + n, :]
        if not _put(k[..., first : first + n, :], v[..., first : first + n, :], room, check):
            raise _refusal(moved(room, "cpu"), first)
        history = history.settled(history.length + n, threads)
    return history


def _put(keys: Array, values: Array, room: Array, check: bool) -> bool:
    """Whether they are finite."""
    if on_host(room):
        room[0], room[1] = keys, values
        return bool(np.isfinite(room).all())
    try:
        cuda().put_tokens(handle_of(keys), handle_of(values), room, check)
    except Fault:
        return False
    return True


def _tokens(given: Any, name: str, exact: Array, threads: int) -> Array:
    array, held = beside(exact, as_floats(given, name), name), exact.shape[1:]
    if array.shape[:-2] != held[:-2] or array.shape[-1] != held[-1]:
        needed = ", ".join(map(str, (*held[:-2], "n", held[-1])))
        raise ValueError(f"{name} has shape {array.shape}, but the cache takes [{needed}]")
    return widened(array, threads) if array.itemsize == 8 else native(array)


def _count(given: Any, name: str, least: int = 0) -> int:
    try:
        count = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {given!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    return count


def _refusal(room: Array, first_token: int) -> ValueError:
    side, *leading, token, channel = index = np.argwhere(~np.isfinite(room))[0].tolist()
    return ValueError(
        f"{('keys', 'values')[side]}{[*leading, first_token + token, channel]} is "
        f"{room[tuple(index)]}; a cache takes finite values"
    )
