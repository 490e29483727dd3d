"""Keeps floatx's threads and PyTorch's from fighting over the cores.

After a parallel operation, OpenMP's workers spin for milliseconds, on the cores that floatx's need.
So a small product stays on the calling thread, and a large one first sends those workers home.
"""

import ctypes
import os
from collections.abc import Callable

import torch

_SHARED = 1 << 21
"""The fewest multiplications that gain from a second thread."""
_WORTH_A_RESTART = 1 << 22
"""Likewise, times the square of the threads: more are slower to start, and finish sooner."""
_SOFT_PAUSE = 1


def threads_for(n_multiplications: int) -> int:
    if n_multiplications < _SHARED or (threads := torch.get_num_threads()) == 1:
        return 1
    if _pause and n_multiplications >= _WORTH_A_RESTART * threads**2:
        _pause(_SOFT_PAUSE)  # OpenMP starts them again when it needs them
    return threads


def _find_pause() -> Callable[[int], int] | None:
    """That of the OpenMP which PyTorch has loaded, if it is GNU's. Others have not been tried."""
    try:
        pause = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):
        return None
    os.register_at_fork(after_in_child=_never_pause)
    return pause


def _never_pause() -> None:
    """A forked child would wait for ever for its parent's workers."""
    global _pause
    _pause = None


_pause = _find_pause()
