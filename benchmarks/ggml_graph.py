"""ggml's matrix product and attention, as llama.cpp runs them: a one-node graph, on one thread."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from . import ggml


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def _call(name: str, result: Any, *arguments: Any) -> Any:
    """An argument that is a plain int is a pointer."""
    function = getattr(ggml.library("ggml-cpu"), f"ggml_{name}")
    function.restype = result
    return function(*(c_void_p(a) if isinstance(a, int) else a for a in arguments))


# ggml would print a line for each tensor that it repacks.
_SILENCE = CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


def _buffer_type(name: str) -> int | None:
    registry = _call("backend_cpu_reg", c_void_p)
    listing = _call(
        "backend_reg_get_proc_address", c_void_p, registry, b"ggml_backend_dev_get_extra_bufts"
    )
    device = _call("backend_reg_dev_get", c_void_p, registry, c_size_t(0))
    extras = CFUNCTYPE(POINTER(c_void_p), c_void_p)(listing)(device)
    kind, i = _call("backend_cpu_buffer_type", c_void_p), 0
    while kind and _call("backend_buft_name", c_char_p, kind) != name.encode():
        kind, i = extras[i], i + 1
    return kind


class _Graph:
    """Its operands are in `stored`, and the rest in `running`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        _call("log_set", None, _SILENCE, None)
        self.backend = _call("backend_cpu_init", c_void_p)
        _call("backend_cpu_set_n_threads", None, self.backend, c_int(1))
        self.contexts = [_call("init", c_void_p, _Parameters(1 << 20, None, True)) for _ in "wx"]
        self.stored, self.running = self.contexts
        self.shape = shape

    def tensor(self, context: int, format: str, *shape: int) -> int:
        sizes = (c_int64 * len(shape))(*reversed(shape))
        kind = c_int(ggml.type_id(format))
        return _call("new_tensor", c_void_p, context, kind, c_int(len(shape)), sizes)

    def build(self, result: int, buffer: str, contents: dict[int, np.ndarray]) -> None:
        self.result, self.graph = result, _call("new_graph", c_void_p, self.running)
        _call("build_forward_expand", None, self.graph, result)
        self.buffers = [
            _call("backend_alloc_ctx_tensors_from_buft", c_void_p, context, _buffer_type(name))
            for context, name in ((self.stored, buffer), (self.running, "CPU"))
        ]
        self.is_supported = _call("backend_supports_op", c_bool, self.backend, result)
        for tensor, array in contents.items() if self.is_supported else ():
            _call("backend_tensor_set", None, tensor, array.ctypes.data, 0, array.nbytes)

    def __call__(self) -> None:
        _call("backend_graph_compute", c_int, self.backend, self.graph)

    def values(self) -> np.ndarray:
        out = np.empty(self.shape, np.float32)
        _call("backend_tensor_get", None, self.result, out.ctypes.data, 0, out.nbytes)
        return out

    def __del__(self) -> None:
        for buffer in self.buffers:
            _call("backend_buffer_free", None, buffer)
        for context in self.contexts:
            _call("free", None, context)
        _call("backend_free", None, self.backend)


class Product(_Graph):
    """`x @ weights.T`. `buffer` is "CPU", or "CPU_REPACK", which only some types support."""

    def __init__(self, format: str, data: np.ndarray, x: np.ndarray, buffer: str) -> None:
        super().__init__((len(x), len(data)))
        weights = self.tensor(self.stored, format, len(data), x.shape[1])
        inputs = self.tensor(self.running, "float32", *x.shape)
        result = _call("mul_mat", c_void_p, self.running, weights, inputs)
        self.build(result, buffer, {weights: data, inputs: x})


class Attention(_Graph):
    """Flash attention for one token, `[heads, 1, d]`, on float16 keys and values."""

    def __init__(self, query: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
        super().__init__(query.shape)
        q = self.tensor(self.running, "float32", *query.shape)
        k, v = (self.tensor(self.stored, "float16", *x.shape) for x in (keys, values))
        numbers = map(c_float, (query.shape[-1] ** -0.5, 0, 0))
        result = _call("flash_attn_ext", c_void_p, self.running, q, k, v, None, *numbers)
        self.build(result, "CPU", {q: query, k: keys, v: values})
