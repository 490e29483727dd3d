import functools

import pytest

import floatx as fx
import tiny_models


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "sample.txt"
    path.write_text(tiny_models.prose(), "utf-8")
    return path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a kind of model, or its GGUF file of a type."""
    root = tmp_path_factory.mktemp("tiny")

    @functools.cache
    def path(kind, to=None):
        if not to:
            return root / kind if (root / kind).exists() else tiny_models.make(kind, root / kind)
        fx.convert(path(kind), root / f"{kind}-{to}.gguf", to=to)
        return root / f"{kind}-{to}.gguf"

    return path
