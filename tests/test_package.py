"""The package as a whole: its names, and what importing it costs."""

import ast
import importlib.metadata
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import floatx as fx
from floatx import _cpu


def test_the_types_that_load_and_convert_return(tmp_path):
    fx.save(tmp_path / "a.safetensors", {"w": np.ones(4, np.float16)})
    checkpoint = fx.load(tmp_path / "a.safetensors")
    summary = fx.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert (type(checkpoint), type(summary)) == (fx.Checkpoint, fx.Summary)
    assert pickle.loads(pickle.dumps(summary)) == summary
    assert pickle.loads(pickle.dumps(checkpoint))["w"].tolist() == [1] * 4
    with pytest.raises(AttributeError, match="no attribute 'lode'"):
        _ = fx.lode


def test_importing_brings_in_nothing_heavy():
    code = "import sys, floatx; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"floatx.checkpoint", "floatx.cuda", "ml_dtypes", "torch", "rich"} & {*modules}


def test_the_version_is_the_distribution_s():
    assert fx.__version__ == importlib.metadata.version("floatx")


def test_the_stub_of_the_cpu_back_end_is_true():
    """mypy holds the stub to the Backend protocol, and this the compiled module to the stub."""
    stub = ast.parse(Path(fx.__file__).with_name("_cpu.pyi").read_text())
    declared = {
        node.name: tuple(argument.arg for argument in node.args.args)
        for node in stub.body
        if isinstance(node, ast.FunctionDef)
    }
    compiled = {
        name: function.__code__.co_varnames[: function.__code__.co_argcount]
        for name, function in vars(_cpu).items()
        if hasattr(function, "__code__") and function.__module__ == _cpu.__name__
    }
    assert declared == compiled
