import functools

import pytest

import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model of a kind, which all tests share and none changes."""
    root = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda kind: tiny_models.make(kind, root / kind))


@pytest.fixture(autouse=True)
def seeded(rng):
    pytest.importorskip("torch").manual_seed(int(rng.integers(1 << 31)))
