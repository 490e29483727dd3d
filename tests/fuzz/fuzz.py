"""Fuzzes floatx's parsers with atheris. It is run by hand, not by pytest:

    python tests/fuzz/fuzz.py gguf|safetensors|imatrix CORPUS_FOLDER [libFuzzer's options]

A file must either load and decode, or raise FormatError, within the caps on time and memory.
Each finding belongs in tests/checkpoint as a test.
"""

import contextlib
import json
import math
import random
import struct
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["floatx"]):
    import floatx as fx
    from floatx import _convert  # noqa: F401
    from floatx.checkpoint.contents import read_contents
    from floatx.checkpoint.files import imatrix as _imatrix
    from floatx.checkpoint.files import safetensors as _safetensors

import files

CAPS = ["-max_total_time=600", "-timeout=10", "-rss_limit_mb=1024", "-max_len=16384"]
MOST_BYTES = 1 << 18
# As any dtype it is finite and not 0, and so passes for a scale.
NOISE = np.random.default_rng(0).integers(1, 8, MOST_BYTES, np.uint8).tobytes()
DTYPES = _safetensors.DTYPES | {"F4": _safetensors.FP4}
MODEL_KEYS = ("model_type", "num_key_value_heads", "attention_projection_layout")
ODD_VALUES = [
    *(None, True, False, "", "\ud800", [], {}, [[]], [0], [1, 1], 0.5, math.inf, math.nan),
    *(-1, 0, 1, 2, 3, 4, 8, 16, 32, 128, 2**31, 2**58, 2**63, 2**64, 10**400),
    *DTYPES,
    *fx.formats(),
]


def use(path):
    with contextlib.suppress(fx.FormatError):
        checkpoint = fx.load(path)
        assert isinstance(checkpoint.metadata, dict)
        for name in checkpoint:
            with contextlib.suppress(fx.FormatError):
                if isinstance(tensor := checkpoint[name], fx.QArray):
                    assert fx.dequantize(tensor, dtype="bfloat16", threads=1).shape == tensor.shape
        with contextlib.suppress(ValueError):
            fx.convert(path, path.with_name("out" + path.suffix), dry_run=True)


def fuzz_gguf(data, folder):
    (folder / "model.gguf").write_bytes(data)
    use(folder / "model.gguf")


def gguf_seeds(folder):
    def fill(writer):
        writer.add_custom_alignment(8)
        writer.add_token_list(["a", "bc"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_uint16("split.count", 1)
        writer.add_float32("number", 1.5)

    blocks = np.frombuffer(NOISE[:144], np.uint8).reshape(1, -1)
    tensors = {"a": np.ones((2, 3), "f2"), "b": (blocks, "Q4_0"), "c": (blocks, "Q4_K")}
    yield files.write_gguf(folder / "seed.gguf", tensors, fill).read_bytes()

    def reshape(writer):
        for name, shape in {"a": [3, 2], "b": [4, 64], "c": [32, 8]}.items():
            writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)

    yield files.write_gguf(folder / "seed.gguf", tensors, reshape).read_bytes()
    experts = {"e.weight": (blocks.reshape(2, 2, 36), "NVFP4")}
    experts |= dict.fromkeys(("e.scale", "e.input_scale"), np.ones(2, "f4"))
    yield files.write_gguf(folder / "seed.gguf", experts).read_bytes()


def fuzz_imatrix(data, folder):
    (folder / "imatrix").write_bytes(data)
    with contextlib.suppress(fx.FormatError):
        for importance in _imatrix.read(folder / "imatrix").weights.values():
            for shape in ((3, 4), (2, 3, 2), importance.sums.shape):
                with contextlib.suppress(fx.FormatError):
                    if len(shape) > 1 and all(shape):
                        importance.check(shape)


def imatrix_seeds(folder):
    tensors = {"w.in_sum2": np.ones((2, 2), "f4"), "w.counts": np.ones((2, 1), "f4")}
    yield files.write_gguf(folder / "seed.gguf", tensors).read_bytes()
    yield struct.pack("<ii1sii4fii1s", 1, 1, b"w", 2, 4, 1, 2, 3, 4, 9, 1, b"t")


def fuzz_safetensors(data, folder):
    """Random bytes seldom get past the container, so an input may also be a sketch of a folder."""
    model = folder / "model"
    model.mkdir(exist_ok=True)
    try:
        config, data = _drawn(json.loads(data))
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        config = {}
    (model / "config.json").write_text(json.dumps(config))
    (model / "model.safetensors").write_bytes(data)
    use(model)


def _drawn(sketch):
    """The config and the file. A tensor is [dtype, shape], then any numbers or JSON in it."""
    metadata = {key: json.dumps(value) for key, value in sketch["metadata"].items()}
    header, data = {"__metadata__": metadata}, b""
    for name, (code, shape, *content) in sketch["tensors"].items():
        dtype = DTYPES[code]
        if not content:
            count = math.prod(map(int, shape))
            size = count // 2 if code == "F4" else count * _safetensors.ITEM_BYTES[dtype]
            stored = NOISE[: max(min(size, MOST_BYTES), 0)]
        elif isinstance(content[0], dict):
            stored = json.dumps(content[0]).encode()
            shape = [len(stored)]
        else:
            stored = np.array(content[0], dtype).tobytes()
        offsets = [len(data), len(data := data + stored)]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    return sketch["config"], struct.pack("<Q", len(text)) + text + data


def _sketches(path):
    """One for each kind of weight, with what the config and the header say of it."""
    checkpoint, raw = read_contents(path), read_contents(path, raw=True)
    config = {
        key: value
        for key, value in (checkpoint.config or {}).items()
        if "quant" in key or key in MODEL_KEYS
    }
    kinds = {
        (entry.format, len(entry.shape), len(entry.parts), *entry.options): entry
        for entry in checkpoint.entries.values()
        if entry.is_quantised
    }
    for entry in kinds.values():
        module, parts = entry.name.removesuffix("weight"), {part.name for part in entry.parts}
        tensors = {
            name: _described(stored)
            for name, stored in raw.entries.items()
            if name in parts or name.startswith(module)
        }
        metadata = {
            key: json.loads(text)
            for key, text in raw.metadata.items()
            if key != "format" and (key == entry.name or key not in checkpoint.entries)
        }
        if header := metadata.get("_quantization_metadata"):
            header["layers"] = {k: v for k, v in header["layers"].items() if f"{k}." == module}
        yield json.dumps({"config": config, "metadata": metadata, "tensors": tensors}).encode()


def _described(stored):
    described = [next(code for code in DTYPES if DTYPES[code] == stored.format), stored.shape]
    if stored.name.endswith(("nf4", "fp4", "comfy_quant")):
        return [*described, stored.data.json()]
    if stored.name.endswith(("weight_shape", "weight_format", "g_idx", ":groups")):
        return [*described, stored.data.array().tolist()]
    return described


def safetensors_seeds(folder):
    saved = folder / "seed.safetensors"
    yield files.write(saved, {"a": np.ones(2, "f4"), "b": np.ones((1, 3), "u1")}).read_bytes()
    weights = [fx.zeros((2, 128), format) for format in ("tcq2", "rowwise4")]
    for path in map(files.fixture, files.FIXTURES):
        yield from _sketches(path)
        weights.append(next(t for t in fx.load(path).values() if isinstance(t, fx.QArray)))
    for weight in weights:
        fx.save(saved, {"w": weight})
        yield from _sketches(saved)


def _places(node):
    for key in list(node if isinstance(node, dict) else range(len(node))):
        yield node, key
        if isinstance(node[key], dict) or (isinstance(node[key], list) and len(node[key]) < 20):
            yield from _places(node[key])


def mutate_sketch(data, max_size, seed):
    """Removes, replaces or nudges a node or two of the JSON; or else mutates the bytes."""
    rng = random.Random(seed)
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        sketch = json.loads(data)
        for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3])):
            (node, key), (other, other_key) = rng.choices(list(_places(sketch)), k=2)
            values = [rng.choice(ODD_VALUES), other[other_key]]
            if type(old := node[key]) is int:
                values += [old + 1, old - 1, old * 2, old // 2, 0]
            node[key] = json.loads(json.dumps(rng.choice(values)))
            if rng.random() < 0.15:
                del node[key]
        if (text := json.dumps(sketch).encode()) != data:
            return text[:max_size]
    return atheris.Mutate(data, max_size)


def main():
    program, parser, corpus, *options = sys.argv
    Path(corpus).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder, fuzz = Path(scratch), globals()[f"fuzz_{parser}"]
        for i, seed in enumerate(globals()[f"{parser}_seeds"](folder)):
            Path(corpus, f"seed-{i}").write_bytes(seed)
        mutator = {"custom_mutator": mutate_sketch} if parser == "safetensors" else {}
        atheris.Setup(
            [program, *CAPS, *options, corpus], lambda data: fuzz(data, folder), **mutator
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
