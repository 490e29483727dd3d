"""GGUF blocks against their authors' vectors and tables. The harness covers random bytes."""

import gguf
import numpy as np
import pytest

import floatx as fx
from floatx._registry.formats import REGISTRY
from oracles.gguf import decode, package_type
from support import DATA, OUTPUTS, assert_same_bits, rounded, third_party

TYPES = [name for name, format in REGISTRY.items() if format.family == "gguf"]
TABLES = np.load(DATA / "gguf" / "tables.npz")


def test_every_vector_file_has_a_format():
    assert {path.stem for path in (DATA / "gguf").glob("*.npz")} == {*TYPES, "tables"}


@pytest.mark.parametrize("name", TYPES)
def test_golden_vectors(isa, name):
    vector = np.load(DATA / "gguf" / f"{name}.npz")
    for dtype in OUTPUTS:
        actual = fx.dequantize(vector["packed"], name, dtype=dtype)
        assert_same_bits(actual, rounded(vector["expected"], dtype))


@pytest.mark.parametrize("name", TYPES)
def test_the_oracle_agrees_with_the_golden_vectors(name):
    vector = np.load(DATA / "gguf" / f"{name}.npz")
    assert_same_bits(decode(name, vector["packed"]), vector["expected"])


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("smollm2", "q4_k"),
        ("smollm2", "q6_k"),
        ("mistral_7b", "iq2_xxs"),
        ("mistral_7b", "iq3_xxs"),
    ],
)
def test_published_models(isa, model, name):
    vector = np.load(third_party(f"published/{model}_{name}.npz"))
    assert_same_bits(fx.dequantize(vector["packed"], name), vector["expected"])


@pytest.mark.parametrize(
    "name", ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
)
def test_every_codebook_entry(isa, name, rng):
    data = rng.integers(0, 256, (1500, REGISTRY[name].block_bytes), np.uint8)
    if name == "iq1_m":  # d is 1.0, in the top nibbles of the last four halfwords
        data[:, 49::2] = data[:, 49::2] & 15 | np.array([0, 0, 0xC0, 0x30], np.uint8)
    else:
        data[:, :2] = [0, 0x3C]
    expected = decode(name, data)
    assert_same_bits(fx.dequantize(data, name), expected)

    # The bytes did reach them all: every entry's direction is among the decoded groups.
    grid = gguf.quants._type_traits[package_type(name)].grid[0, 0].astype(np.float64)
    groups = expected.reshape(-1, grid.shape[1]).astype(np.float64)
    grid, groups = (grid + 0.125, groups) if name.startswith("iq1") else (grid, abs(groups))
    reached = {row.tobytes() for row in groups / abs(groups[:, :1])}
    assert all(row.tobytes() in reached for row in grid / abs(grid[:, :1]))


def blocks_with_unit_d(name, count):
    blocks = np.zeros((count, REGISTRY[name].block_bytes), np.uint8)
    blocks[:, 1] = 0x3C
    return blocks


@pytest.mark.parametrize(("name", "width", "unit"), [("iq2_xxs", 8, 1 / 8), ("iq3_xxs", 4, 1 / 4)])
def test_published_grids(isa, name, width, unit):
    blocks = blocks_with_unit_d(name, 256)
    blocks[:, 2] = np.arange(256)
    expected = TABLES[f"{name}_grid"].view(np.uint8).reshape(256, width) * unit
    np.testing.assert_array_equal(fx.dequantize(blocks, name)[:, :width], expected)


def test_published_sign_patterns(isa):
    blocks = blocks_with_unit_d("iq2_xxs", 128)
    blocks[:, 6] = np.arange(128)
    negative = fx.dequantize(blocks, "iq2_xxs")[:, :8] < 0
    patterns = np.packbits(negative, axis=1, bitorder="little")[:, 0]
    np.testing.assert_array_equal(patterns, TABLES["sign_patterns"])


@pytest.mark.parametrize(
    ("name", "bits", "count", "offset", "scale"),
    [("iq2_k", 2, 4, 12, -8), ("iq3_k", 3, 2, 14, 1), ("iq4_k", 4, 2, 16, -32)],
)
def test_published_level_tables(isa, name, bits, count, offset, scale):
    table = TABLES[f"{name.replace('_', '')}_table"].view(np.int8).reshape(-1, count)
    entry = np.arange(len(table))[:, None]
    codes = entry >> bits * np.arange(count) & 2**bits - 1
    blocks = blocks_with_unit_d(name, len(table))
    blocks[:, 2:3] = entry >> bits * count  # the flag
    blocks[:, offset : offset + count] = codes & 3 if bits == 3 else codes
    if bits == 3:
        blocks[:, 78 : 78 + count] = codes >> 2
    np.testing.assert_array_equal(fx.dequantize(blocks, name)[:, :count] / scale, table)


def test_drop_in_for_the_gguf_package(tmp_path, rng):
    writer, values = gguf.GGUFWriter(tmp_path / "m.gguf", "test"), rng.normal(size=(2, 3, 256))
    for name in ("F32", "F16", "BF16", "Q4_0", "Q8_0", "MXFP4", "TQ2_0"):
        member = gguf.GGMLQuantizationType[name]
        writer.add_tensor(name, gguf.quantize(values.astype(np.float32), member), raw_dtype=member)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors:
        expected = np.asarray(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert_same_bits(fx.dequantize(tensor.data, tensor.tensor_type), expected, tensor.name)
