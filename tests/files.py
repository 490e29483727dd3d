"""Checkpoints for tests, read and written by the formats' own packages."""

import json
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors

import floatx as fx
from support import DATA, assert_same_bits

_FOLDERS = {
    path.parents[1].name: path.parents[1]
    for path in sorted(DATA.glob("*/*/input/model*.safetensors"))
}
FIXTURES = [name for name, path in _FOLDERS.items() if (path / "expected.safetensors").exists()]
REFUSALS = {
    name: (path / "refuse.txt").read_text().strip()
    for name, path in _FOLDERS.items()
    if name not in FIXTURES
}
"""With a word that the message must have."""
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn

_DTYPES = {
    **{"BF16": BF16, "F8_E4M3": FP8, "F8_E8M0": ml_dtypes.float8_e8m0fnu, "BOOL": bool},
    "F8_E5M2": ml_dtypes.float8_e5m2,
    **{f"{k}{8 * size}": f"{k.lower()}{size}" for k in "UIF" for size in (1, 2, 4, 8)},
}


def fixture(name):
    """The path that a user would give."""
    folder = _FOLDERS[name] / "input"
    return folder if (folder / "config.json").exists() else folder / "model.safetensors"


def copy_of(name, parent):
    return shutil.copytree(_FOLDERS[name] / "input", parent / name)


def expected(name):
    return read(_FOLDERS[name] / "expected.safetensors")


def read(path):
    """The tensors of a safetensors file, or of all those in a folder."""
    return {
        name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for file in (sorted(path.glob("*.safetensors")) if path.is_dir() else [path])
        for name, tensor in safetensors.deserialize(file.read_bytes())
    }


def write(path, tensors, metadata=None):
    arrays = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
    specs = {
        name: safetensors.TensorSpec(
            dtype=a.dtype.name, shape=a.shape, data_ptr=a.ctypes.data, data_len=a.nbytes
        )
        for name, a in arrays.items()
    }
    safetensors.serialize_file(specs, path, metadata)
    return path


def write_gguf(path, tensors, fill=lambda writer: None, **options):
    """`tensors` holds arrays, and pairs of bytes and a type's name."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def edit_tensors(path, change):
    tensors = read(path)
    change(tensors)
    write(path, tensors)


def contents(path):
    """The bytes of every file, hidden ones too."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {str(p.relative_to(path)): p.read_bytes() for p in files if p.is_file()}


def assert_same_tensors(actual, wanted):
    assert actual.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert_same_bits(np.atleast_1d(actual[name]), np.atleast_1d(tensor), name)
        assert actual[name].shape == tensor.shape


def assert_converts(source, name):
    fx.convert(source, out := source.with_name("out"))
    assert_same_tensors(read(out), expected(name))
    return out


def assert_refused(source, message):
    with pytest.raises(fx.FormatError, match=message):
        fx.convert(source, out := source.with_name("out"))
    assert not out.exists()


def set_quantisation(folder, changes):
    for path in (folder / "config.json", *folder.glob("quantiz*_config.json")):
        edit_json(path, lambda config: config.get("quantization_config", config).update(changes))


def folder_of(parent, tensors, **quantisation):
    (folder := parent / "model").mkdir()
    write(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantisation}))
    return folder
