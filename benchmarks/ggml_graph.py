"""ggml's matrix product, as llama.cpp runs it: a graph of one node, on one thread."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from . import ggml

_FLOAT32 = 0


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


class Product:
    """`x @ weights.T`. `buffer` is "CPU", or "CPU_REPACK", which only some types support."""

    def __init__(self, format: str, data: np.ndarray, x: np.ndarray, buffer: str) -> None:
        _call("log_set", None, _SILENCE, None)
        self.backend = _call("backend_cpu_init", c_void_p)
        _call("backend_cpu_set_n_threads", None, self.backend, c_int(1))
        self.contexts = [_call("init", c_void_p, _Parameters(1 << 20, None, True)) for _ in "wx"]
        self.shape = (len(x), len(data))

        def matrix(context: int, kind: int, n_rows: int) -> int:
            sizes = (c_int64(x.shape[1]), c_int64(n_rows))
            return _call("new_tensor_2d", c_void_p, context, c_int(kind), *sizes)

        stored, running = self.contexts
        weights, inputs = (
            matrix(stored, ggml.type_id(format), len(data)),
            matrix(running, _FLOAT32, len(x)),
        )
        self.result = _call("mul_mat", c_void_p, running, weights, inputs)
        self.graph = _call("new_graph", c_void_p, running)
        _call("build_forward_expand", None, self.graph, self.result)
        self.buffers = [
            _call("backend_alloc_ctx_tensors_from_buft", c_void_p, context, _buffer_type(name))
            for context, name in ((stored, buffer), (running, "CPU"))
        ]
        self.is_supported = _call("backend_supports_op", c_bool, self.backend, self.result)
        for tensor, array in ((weights, data), (inputs, x)) if self.is_supported else ():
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
