import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import floatx as fx
from floatx import _cpu
from support import EMULATED

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15 if EMULATED else 150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--isa", help="test this ISA alone, and fail unless floatx picks it unasked")


def pytest_configure(config):
    wanted = config.getoption("--isa")
    if wanted and fx.cpu_info().isa != wanted:
        raise pytest.UsageError(f"floatx picked {fx.cpu_info().isa}, not {wanted}")


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        wanted = metafunc.config.getoption("--isa")
        metafunc.parametrize("isa", [wanted] if wanted else _cpu.ISAS, indirect=True)


@pytest.fixture
def isa(request):
    """Runs the test once with each ISA."""
    if request.param not in fx.cpu_info().available:
        pytest.skip(f"this CPU lacks {request.param}")
    _cpu.force_isa(request.param)
    assert fx.cpu_info().isa == request.param
    yield request.param
    _cpu.force_isa(None)


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so a failure repeats."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
