"""What tests share: bit comparison, guarded memory and data."""

import ctypes
import itertools
import mmap
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

DATA = Path(__file__).parent / "data"
OUTPUTS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

# Set under QEMU, where tests shrink their sweeps.
EMULATED = bool(os.environ.get("FLOATX_TEST_EMULATED"))


def third_party(name):
    """A file that may not be redistributed with floatx; the test is skipped without it."""
    folder = os.environ.get("FLOATX_TEST_PUBLIC", Path(__file__).parents[2] / "shared" / "public")
    path = Path(folder) / name
    if not path.exists():
        pytest.skip(f"third-party data {name} is absent (FLOATX_TEST_PUBLIC names its folder)")
    return path


def rounded(values, dtype):
    with np.errstate(all="ignore"):
        return values.astype(OUTPUTS[dtype])


def assert_same_bits(actual, expected, note=""):
    """Equal to the last bit, the sign of zero included; any NaN matches any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    bits = f"u{actual.itemsize}"
    with np.errstate(all="ignore"):
        both_nan = np.isnan(actual) & np.isnan(expected)
    wrong = np.argwhere((actual.view(bits) != expected.view(bits)) & ~both_nan)
    if len(wrong):
        first = tuple(wrong[0].tolist())
        pytest.fail(
            f"{len(wrong)} of {actual.size} differ, first at {first}: "
            f"{actual[first]!r}, expected {expected[first]!r} {note}"
        )


def is_interrupted(n_lines, source, function, *arguments):
    """Calls it, with a KeyboardInterrupt after so many lines in files whose path has `source`."""
    lines, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(lines) == n_lines:
            raise KeyboardInterrupt
        return trace if source in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        function(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def guarded(array, side="after"):
    """A copy of `array` with an unreadable page directly "before" or "after" it."""
    page = mmap.PAGESIZE
    n_bytes = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, n_bytes + 2 * page), np.uint8)
    for start in (0, page + n_bytes):
        address, size = ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page)
        if sys.platform == "win32":
            old = ctypes.byref(ctypes.c_ulong())
            assert ctypes.windll.kernel32.VirtualProtect(address, size, 1, old)
        else:
            assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
    return _copy_to(memory, page if side == "before" else page + n_bytes - array.nbytes, array)


def misaligned(array, offset=1):
    """A copy of `array` that starts `offset` bytes into a cache line."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    return _copy_to(memory, -memory.ctypes.data % 64 + offset, array)


def _copy_to(memory, start, array):
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
