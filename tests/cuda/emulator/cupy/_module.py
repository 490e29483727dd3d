"""Builds a kernel's unchanged source with g++ and the sanitizers, and launches it on the CPU.

FLOATX_TEST_BUILDS     the folder that keeps the builds
FLOATX_TEST_LAUNCHED   a file that gains a line for each module that NVRTC would compile
FLOATX_TEST_MUTANTS    a folder of .cu files that replace the kernels of their names
"""

import ctypes
import functools
import hashlib
import json
import os
import subprocess
from pathlib import Path

import numpy as np

from . import cuda
from ._array import ndarray, require_current_device

EMULATOR = Path(__file__).parents[1]
GXX = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fcf-protection=none"]
KERNEL_OPTIONS = [
    *("-O0", "-g1", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fsanitize=address,alignment,bounds,shift-exponent,integer-divide-by-zero",),
    *("-fno-sanitize-recover=all", "-include", str(EMULATOR / "device.hpp")),
]


class RawModule:
    def __init__(self, *, code, options):
        self._code, self._options = code, options

    def get_function(self, name):
        with open(os.environ.get("FLOATX_TEST_LAUNCHED", os.devnull), "a") as log:
            print(json.dumps([name, self._code, self._options]), file=log)
        mutants = os.environ.get("FLOATX_TEST_MUTANTS")
        if mutants and (mutant := Path(mutants, f"{name}.cu")).exists():
            self._code = mutant.read_text()
        constants = dict(o[2:].split("=") for o in self._options if o.startswith("-DJIT_"))
        options = [o for o in self._options if o.startswith(("-I", "-DFX_"))]
        options += [f"-D{key}=emulator_constants[{i}]" for i, key in enumerate(sorted(constants))]
        library = _library(f"{self._code}\nEMULATOR_EXPORT({name})\n", *options)
        self._library = library
        return functools.partial(_launch, library, [int(v) for _, v in sorted(constants.items())])

    def get_global(self, name):
        address = ctypes.addressof(ctypes.c_char.in_dll(self._library, name))
        return cuda.MemoryPointer(cuda.UnownedMemory(address, 0, self, cuda.Device().id), 0)


def _launch(library, constants, grid, block, args):
    (n_blocks,), (n_threads,) = grid, block
    assert 0 < n_blocks < 2**31
    assert n_threads in range(32, 513, 32)
    ctypes.c_int.in_dll(library, "emulator_arch").value = cuda.state.arch
    (ctypes.c_int * len(constants)).in_dll(library, "emulator_constants")[:] = constants

    cuda.enqueue()
    values = [_by_value(argument) for argument in args]
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    sizes = (ctypes.c_uint * (len(values) + 1))(*(value.nbytes for value in values))
    library.emulator_launch.restype = ctypes.c_bool
    if not library.emulator_launch(n_blocks, n_threads, pointers, sizes):
        raise TypeError(f"the kernel does not take arguments of {sizes[:-1]} bytes")


def _by_value(argument):
    if isinstance(argument, ndarray):
        require_current_device(argument)
        return np.array(argument.data.ptr, np.uint64)
    value = np.array(0 if argument is None else argument)
    assert value.size == 1
    assert value.dtype != object
    return value


@functools.cache
def _library(code, *options):
    scheduler = _built("", "-O1", "-U_FORTIFY_SOURCE", "-c", str(EMULATOR / "scheduler.cpp"))
    return ctypes.CDLL(_built(code, *KERNEL_OPTIONS, *options, "-shared", scheduler, "-xc++", "-"))


def _built(code, *options):
    own = [path.read_text() for path in sorted(EMULATOR.glob("*.?pp"))]
    digest = hashlib.sha256(repr((code, options, own)).encode()).hexdigest()
    path = Path(os.environ["FLOATX_TEST_BUILDS"], f"{digest[:20]}.o")
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run([*GXX, *options, "-o", draft], input=code, text=True, env=plain, check=True)
        draft.rename(path)
    return str(path)
