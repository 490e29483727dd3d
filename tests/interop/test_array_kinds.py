"""Whatever holds the bytes, and however they lie, the values are the same."""

import array
import ctypes
import mmap
import pickle
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest

import floatx as fx
from oracles import sample
from support import OUTPUTS, assert_same_bits

E4M3 = ml_dtypes.float8_e4m3fn


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def codes(rng):
    return rng.integers(0, 256, (6, 40), np.uint8)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def values(codes):
    return codes.view(E4M3).astype(np.float32)


def mapped(data):
    memory = mmap.mmap(-1, len(data))
    memory.write(data)
    return memory


@pytest.mark.parametrize(
    "kind",
    [
        *(bytes, bytearray, memoryview, mapped),
        lambda b: array.array("B", b),
        lambda b: memoryview(b).cast("c"),
        lambda b: ctypes.create_string_buffer(b, len(b)),
    ],
)
def test_buffers(kind, codes):
    data = kind(codes.tobytes())
    assert_same_bits(fx.dequantize(data, "float8_e4m3fn"), values(codes).ravel())
    assert_same_bits(fx.dequantize(data, "FLOAT8_E4M3FN", shape=(6, 40)), values(codes))


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, memoryview])
def test_contiguous_data_is_shared(wrap, codes):
    q = fx.QArray(wrap(codes), "float8_e4m3fn")
    fx.dequantize(q)
    codes[:] = 0x38
    assert (fx.dequantize(q) == 1).all()


@pytest.mark.parametrize(
    "view", [np.transpose, lambda a: a[::2], lambda a: a[::-1, ::-1], lambda a: a[:, 3:]]
)
@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_strides_of_data_scale_and_out(view, wrap, codes, rng):
    scale = rng.normal(size=codes.shape).astype(np.float32)
    q = fx.QArray(wrap(view(codes)), "float8_e4m3fn", scale=wrap(view(scale)))
    out = view(np.zeros(codes.shape, np.float32))
    assert fx.dequantize(q, out=out) is out
    assert_same_bits(out, view(values(codes) * scale))
    scale *= 2
    assert_same_bits(fx.dequantize(q), view(values(codes) * scale))


def test_broadcast_read_only_and_byte_swapped(codes):
    data = np.broadcast_to(codes[0].view(E4M3), (3, 40))
    out = np.zeros((3, 40), ">f4")
    fx.dequantize(data, scale=np.array([1, 2, 3], ">f4"), out=out)
    assert_same_bits(out.astype(np.float32), values(codes[0]) * np.float32([[1], [2], [3]]))


def test_out_may_overlap_the_data(codes):
    out = np.zeros(codes.shape, np.float32)
    data = out.reshape(-1).view(np.uint8)[: codes.size].reshape(codes.shape)
    data[...] = codes
    assert_same_bits(fx.dequantize(data, "float8_e4m3fn", out=out), values(codes))


@pytest.mark.parametrize("shape", [(0,), (0, 32), (3, 0), (2, 0, 32)])
@pytest.mark.parametrize("name", ["float8_e5m2", "float4_e2m1fn_x2", "q4_0"])
def test_empty(name, shape):
    assert fx.dequantize(b"", name, shape=shape).shape == shape


def test_rank_zero():
    assert fx.dequantize(np.array(1.5, E4M3), scale=2) == np.float32(3)


@pytest.mark.parametrize("dtype", OUTPUTS)
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"])
def test_pytorch_in_and_out(torch, name, dtype, codes):
    weight, dtype = (
        torch.from_numpy(codes).view(getattr(torch, f"float8_{name}")),
        getattr(torch, dtype),
    )
    scale = torch.linspace(0.1, 2, 6).bfloat16().requires_grad_()
    same = {"rtol": 0, "atol": 0, "equal_nan": True}
    exact = (weight.float() * scale.detach().float()[:, None]).to(dtype)
    torch.testing.assert_close(fx.dequantize(weight, scale=scale, dtype=dtype), exact, **same)
    out = torch.empty(6, 40, dtype=dtype)
    assert fx.dequantize(weight, scale=scale, round_operands=True, out=out) is out
    torch.testing.assert_close(out, weight.to(dtype) * scale.detach().to(dtype)[:, None], **same)


def test_pytorch_fp4_and_lazy_negation(torch):
    data = torch.tensor([0x21], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert fx.dequantize(data, "float4_e2m1fn_x2", scale=torch.ones(1)._neg_view()).tolist() == [
        -0.5,
        -1,
    ]


def test_narrow_floats_through_dlpack(torch, codes):
    data = torch.from_numpy(codes).view(torch.float8_e4m3fn)
    scale = torch.full((6,), 3, dtype=torch.bfloat16)
    assert_same_bits(fx.dequantize(OnlyDLPack(data), scale=OnlyDLPack(scale)), values(codes) * 3)


def test_a_tensor_without_host_memory_is_refused(torch):
    meta = torch.empty(4, device="meta")
    with pytest.raises(TypeError, match="data is on the device meta"):
        fx.QArray(meta, "float32")
    for name in ("scale", "out"):
        with pytest.raises(TypeError, match=f"{name} is on the device meta"):
            fx.dequantize(bytes(4), "int8", **{name: meta})


def test_a_buffer_of_pointers_is_refused():
    with pytest.raises(TypeError, match="data is a buffer of format 'P'"):
        fx.QArray(memoryview(bytes(8)).cast("P"), "int8")


class Copying:
    """A producer that hands over a copy, in one of the ways that DLPack allows."""

    def __init__(self, array, way):
        self.array, self.shape, self.way = array, array.shape, way
        self.__dlpack_device__ = array.__dlpack_device__

    def __setitem__(self, key, value):
        self.array[key] = value

    def __dlpack__(self, **options):
        if self.way == "flagged":
            return self.array.__dlpack__(copy=True, **options)
        return self.array.copy().__dlpack__(**({} if self.way == "unversioned" else options))


@pytest.mark.parametrize("way", ["flagged", "unflagged", "unversioned"])
def test_a_producers_copy_is_read_but_never_written(way, codes):
    q = fx.QArray(Copying(codes, way), "float8_e4m3fn")
    assert_same_bits(fx.dequantize(q), values(codes))
    with pytest.raises(ValueError, match="out is read-only, or floatx could only get a copy"):
        fx.dequantize(q, out=Copying(np.zeros(q.shape, np.float32), way))
    with pytest.raises(ValueError, match="q's data is read-only, or floatx could only get a copy"):
        fx.set_rows(q, [0], np.ones((1, 40)))


def test_data_that_must_be_copied_into_rows_is_never_written():
    blocks = np.zeros((3, 2, 40), np.uint8)[..., :34]
    with pytest.raises(ValueError, match="floatx could only get a copy"):
        fx.set_rows(fx.QArray(blocks, "q8_0", shape=(3, 64)), [0], np.ones((1, 64)))


def test_scales_that_come_by_dlpack_belong_to_their_rows(codes):
    scale = np.zeros(6, np.float32)
    fx.set_rows(fx.QArray(codes, "int8", scale=OnlyDLPack(scale)), [4], np.full((1, 40), 254.0))
    assert scale.tolist() == [0, 0, 0, 0, 2, 0]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "nvfp4", "q4_k"])
def test_decoding_makes_no_temporary(name, rng):
    q, out = sample(name, 512, 2048, rng).q, np.empty((512, 2048), np.float16)
    tracemalloc.start()
    fx.dequantize(q, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16384


@pytest.mark.parametrize("name", ["float8_e4m3fn", "mxfp4", "q4_0", "tcq2", "rowwise8"])
@pytest.mark.parametrize("dense", ["float64", "float32", "float16"])
def test_floats_held_as_bytes_encode_as_floats(dense, name, rng):
    x = rng.normal(size=(3, 128)).astype(dense)
    held = fx.QArray(x.view(np.uint8), dense)
    assert_same_bits(fx.quantize(held, name).data, fx.quantize(x, name).data)
    x[1, 5] = np.inf
    if name != "float8_e4m3fn":
        with pytest.raises(ValueError, match=r"x\[1, 5\] is inf"):
            fx.quantize(held, name)


def test_a_quantised_tensor_lets_its_source_go(torch):
    x = torch.ones(4, 32, requires_grad=True) * 2
    q, source = fx.quantize(x, "q8_0"), weakref.ref(x)
    del x
    assert source() is None
    assert torch.is_tensor(fx.dequantize(q))


@pytest.mark.parametrize("key", [slice(None), slice(None, None, -1)])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "q4_0", "tcq3"])
def test_qarrays_of_tensors_are_pickled_and_saved(torch, name, key, rng, tmp_path):
    q = fx.quantize(torch.from_numpy(rng.normal(size=(4, 128))), name)[key]
    for protocol in (4, 5):
        assert torch.equal(fx.dequantize(pickle.loads(pickle.dumps(q, protocol))), fx.dequantize(q))
    fx.save(tmp_path / "q.safetensors", {"q": q})
    assert_same_bits(np.asarray(fx.load(tmp_path / "q.safetensors")["q"]), np.asarray(q))


@pytest.mark.parametrize(
    "scale", [np.full(6, 3, ">f2"), np.broadcast_to(np.float32(3), 6), [np.uint8(3)] * 6]
)
def test_a_scale_that_pytorch_cannot_view(torch, scale, codes):
    q = fx.QArray(torch.from_numpy(codes).view(torch.float8_e4m3fn), scale=scale)
    assert q.scale.tolist() == pickle.loads(pickle.dumps(q)).scale.tolist() == [[3]] * 6


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_reshaping_the_data_in_place_changes_nothing(codes):
    q, expected = fx.QArray(codes, "float8_e4m3fn"), values(codes)
    codes.shape = q.data.shape = (2, 120)
    assert_same_bits(fx.dequantize(q), expected)


def test_a_broadcast_out_is_refused(torch, codes):
    with pytest.raises(ValueError, match="out is broadcast"):
        fx.dequantize(codes, "uint8", out=torch.zeros(1, 40).expand(6, 40))
