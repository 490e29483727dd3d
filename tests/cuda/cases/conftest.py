"""These cases hold the CUDA back end to the CPU's bits, with whichever `cupy` can be imported.

`make gpu-check` runs them on a device, and ../test_emulated.py on the emulator. They are named
check_*.py so that pytest does not collect them unasked, and need no package but pytest.
"""

import os
import zlib

import cupy
import numpy as np
import pytest


def pytest_collection_modifyitems(items):
    """FLOATX_TEST_SHARD=2/8 keeps every eighth case, from number 2 on."""
    first, step = map(int, os.environ.get("FLOATX_TEST_SHARD", "0/1").split("/"))
    items[:] = items[first::step]


@pytest.fixture(autouse=True)
def finished_work():
    yield
    cupy.cuda.Device().synchronize()


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
