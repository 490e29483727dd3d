"""An array with CuPy's limits.

It never turns into a NumPy array, and takes none as an operand. It computes only on the current
device, at aligned addresses and with dtypes that CuPy knows, and flushes float32 subnormals.
"""

import operator
from types import SimpleNamespace

import numpy as np

from . import cuda


def require_known_dtype(dtype):
    dtype = np.dtype(dtype)
    if dtype.name.startswith("float8") or not dtype.isnative:
        raise ValueError(f"Unsupported dtype {dtype}")


def wrapped(host, memory=None):
    """Without `memory`, the array is new."""
    if memory is None and cuda.state.allocator:
        array = ndarray(host.shape, host.dtype, cuda.state.allocator(host.nbytes), None)
        array._host[...] = host
        return array
    array = object.__new__(ndarray)
    array._host = host
    array._memory = memory or cuda.BaseMemory(host.ctypes.data, 0, host, cuda.Device().id)
    return array


def require_current_device(array):
    if array.data.device_id != cuda.Device().id:
        raise ValueError("the array is not on the current device")


def computed(function, *args, **kwargs):
    """What one of CuPy's own kernels would do."""
    cuda.enqueue()
    with np.errstate(all="ignore"):
        result = function(*map(_operand, args), **{k: _operand(v) for k, v in kwargs.items()})
    if result is None or kwargs.get("out") is not None:
        return kwargs.get("out")
    result = np.array(result)
    require_known_dtype(result.dtype)
    return wrapped(result)


def _operand(value):
    if isinstance(value, tuple):
        return tuple(map(_operand, value))
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if not isinstance(value, ndarray):
        return value
    require_known_dtype(value.dtype)
    require_current_device(value)
    if not value._host.flags.aligned:
        raise RuntimeError("misaligned address")
    return value._host


def _flushed(x):
    if getattr(x, "dtype", None) != np.float32:
        return x
    return np.where(abs(x) < np.finfo(np.float32).tiny, x * 0, x)


def _arithmetic(function):
    def method(*args, **kwargs):
        return computed(lambda *hosts: _flushed(function(*map(_flushed, hosts), **kwargs)), *args)

    return method


def _in_place(function):
    def method(self, other):
        self[...] = _arithmetic(function)(self, other)
        return self

    return method


def _on_host(function):
    return lambda self: function(self.get())


def _attribute(name):
    return property(lambda self: getattr(self._host, name))


class ndarray:
    __slots__ = ("_host", "_memory")
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides):
        self._memory = memptr.mem
        if 0 in shape:
            self._host = np.empty(shape, dtype)
            return
        interface = {
            "version": 3,
            "data": (memptr.ptr, False),
            "typestr": f"=u{np.dtype(dtype).itemsize}",
            "shape": shape,
            "strides": strides,
        }
        self._host = np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)

    shape, strides, dtype = map(_attribute, ("shape", "strides", "dtype"))
    ndim, size, itemsize, nbytes = map(_attribute, ("ndim", "size", "itemsize", "nbytes"))

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._host.flags.c_contiguous)

    @property
    def data(self):
        return cuda.MemoryPointer(self._memory, self._host.ctypes.data - self._memory.ptr)

    @property
    def device(self):
        return cuda.Device(self._memory.device_id)

    def __len__(self):
        return len(self._host)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    # ---- Views ----

    @property
    def T(self):
        return wrapped(self._host.T, self._memory)

    def transpose(self, *axes):
        return wrapped(self._host.transpose(*axes), self._memory)

    def __reduce__(self):
        return wrapped, (self.get(),)

    def view(self, dtype):
        return wrapped(self._host.view(dtype), self._memory)

    def squeeze(self, axis=None):
        return wrapped(self._host.squeeze(axis), self._memory)

    def reshape(self, *shape):
        host = self._host.reshape(*shape)
        if host.size and not np.may_share_memory(host, self._host):
            return self.copy().reshape(*shape)
        return wrapped(host, self._memory)

    def ravel(self):
        return self.reshape(-1)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(index, (ndarray, np.ndarray, list)) for index in key):
            return computed(operator.getitem, self, key)
        return wrapped(self._host[key if Ellipsis in key else (*key, ...)], self._memory)

    # ---- Kernels ----

    def __setitem__(self, key, value):
        computed(operator.setitem, self, key, value)

    def copy(self):
        return computed(np.ndarray.copy, self)

    def astype(self, dtype, order="K", copy=True):
        if dtype != self.dtype:
            return _arithmetic(np.ndarray.astype)(self, dtype, order)
        return self if not copy and self.flags.c_contiguous else self.copy()

    def cumsum(self, dtype=None, out=None):
        return computed(np.cumsum, self, dtype=dtype, out=out)

    def take(self, indices, axis=None):
        return computed(np.take, self, indices, axis=axis)

    def dot(self, b):
        return computed(lambda *both: np.dot(*(x.astype(float) for x in both)), self, b).astype(
            self.dtype
        )

    def clip(self, min, max):
        return _arithmetic(np.clip)(self, min, max)

    def argsort(self):
        return computed(np.argsort, self, kind="stable")

    min, max, sum, any, all = map(_arithmetic, (np.min, np.max, np.sum, np.any, np.all))
    argmin, argmax = map(_arithmetic, (np.argmin, np.argmax))
    __add__, __mul__, __floordiv__ = map(_arithmetic, (np.add, np.multiply, np.floor_divide))
    __and__, __or__, __xor__ = map(_arithmetic, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __lshift__, __rshift__ = map(_arithmetic, (np.left_shift, np.right_shift))
    __lt__, __le__, __eq__ = map(_arithmetic, (np.less, np.less_equal, np.equal))
    __gt__, __ge__, __ne__ = map(_arithmetic, (np.greater, np.greater_equal, np.not_equal))
    __invert__ = _arithmetic(np.invert)
    __iadd__, __imul__, __ior__ = map(_in_place, (np.add, np.multiply, np.bitwise_or))

    # ---- Copies to and from the host ----

    def set(self, arr):
        cuda.synchronising("a copy from the host")
        cuda.enqueue()
        np.copyto(self._host, arr, casting="no")

    def get(self):
        packed = self if self.flags.c_contiguous else self.copy()
        cuda.get_current_stream().synchronize()
        if cuda.state.busy:
            raise RuntimeError("a copy to the host races with work on another stream")
        return packed._host.copy()

    __bool__, __int__, __float__ = map(_on_host, (bool, int, float))
    item, tolist = map(_on_host, (np.ndarray.item, np.ndarray.tolist))
