import functools
import shutil

import pytest

import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model of a kind, which all tests share and none changes."""
    root = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda kind: tiny_models.make(kind, root / kind))


@pytest.fixture
def copy(tiny, tmp_path):
    """The same, to be changed."""
    return lambda kind: shutil.copytree(tiny(kind), tmp_path / kind)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"
