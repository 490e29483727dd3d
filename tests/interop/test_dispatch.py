"""Which kernels run: a pure function of the CPU's registers and the environment."""

import os
import subprocess
import sys

import pytest

import floatx as fx
from floatx import _cpu

FMA, OSXSAVE, AVX, F16C = 1 << 12, 1 << 27, 1 << 28, 1 << 29
AVX2, AVX512F, AVX512DQ, AVX512BW, AVX512VL = 1 << 5, 1 << 16, 1 << 17, 1 << 30, 1 << 31
LEAF1, LEAF7 = FMA | OSXSAVE | AVX | F16C, AVX2 | AVX512F | AVX512DQ | AVX512BW | AVX512VL
TURIN, GENOA, GRANITE_RIDGE, ICE_LAKE = 0x00B00F21, 0x00A10F11, 0x00B40F40, 0x000606A6
AMD, INTEL = b"AuthenticAMD", b"GenuineIntel"


def cpu(vendor=INTEL, signature=ICE_LAKE, leaf1=LEAF1, leaf7=LEAF7, xcr0=0xE7):
    return _cpu.describe_x86(vendor, signature, leaf1, leaf7, xcr0)


def chosen(description, format="float8_e4m3fn", dtype="bfloat16", forced=None):
    return _cpu.choose_decode_isa(description, forced, format, dtype)


def run(*arguments, **environment):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("FLOATX_")}
    return subprocess.run(
        [sys.executable, *arguments], env=clean | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("signature", "family", "model"), [(TURIN, 26, 2), (GENOA, 25, 17), (ICE_LAKE, 6, 106)]
)
def test_family_and_model(signature, family, model):
    description = cpu(signature=signature)
    assert (description["family"], description["model"]) == (family, model)


@pytest.mark.parametrize("missing", [FMA, OSXSAVE, AVX, F16C])
def test_avx2_needs_its_companions(missing):
    assert chosen(cpu(leaf1=LEAF1 & ~missing)) == "scalar"


@pytest.mark.parametrize("missing", [AVX512F, AVX512DQ, AVX512BW, AVX512VL])
def test_avx512_needs_all_four_parts(missing):
    assert chosen(cpu(leaf7=LEAF7 & ~missing)) == "avx2"


@pytest.mark.parametrize(
    ("xcr0", "best"), [(0xE7, "avx512"), (0x67, "avx2"), (0x07, "avx2"), (0xE3, "scalar")]
)
def test_the_system_must_save_the_registers(xcr0, best):
    assert chosen(cpu(xcr0=xcr0)) == best


@pytest.mark.parametrize(
    ("leaf7", "leaf7_ecx", "leaf7_1_eax", "isas"),
    [
        (LEAF7, 1 << 11, 0, {"avx512"}),  # Ice Lake
        (LEAF7, 1 << 11, 1 << 4, {"avx2", "avx512"}),  # Zen 5
        (AVX2, 0, 1 << 4, {"avx2"}),  # Alder Lake
        (AVX2, 1 << 11, 0, set()),
        (0, 1 << 11, 1 << 4, set()),
    ],
)
def test_a_dot_product_needs_its_isa(leaf7, leaf7_ecx, leaf7_1_eax, isas):
    found = _cpu.describe_x86(INTEL, ICE_LAKE, LEAF1, leaf7, 0xE7, leaf7_ecx, leaf7_1_eax)
    assert {isa for i, isa in enumerate(_cpu.ISAS) if found["dot_products"] >> i & 1} == isas


def test_the_zen5_quirk_is_narrow():
    turin = cpu(AMD, TURIN)
    assert chosen(turin) == chosen(turin, "float8_e5m2") == "avx2"
    assert chosen(turin, forced="avx512") == "avx512"
    assert chosen(turin, dtype="float16") == chosen(turin, dtype="float32") == "avx512"
    assert chosen(turin, "q4_k") == chosen(turin, "float4_e2m1fn_x2") == "avx512"
    for other in (cpu(AMD, GENOA), cpu(AMD, GRANITE_RIDGE), cpu(INTEL, TURIN)):
        assert chosen(other) == "avx512"
    assert chosen(cpu(AMD, TURIN, xcr0=3)) == "scalar"


def test_cpu_info_reports_the_quirk_that_applies():
    info = fx.cpu_info()
    assert info.available[0] == "scalar" and info.isa in info.available
    is_turin = (info.vendor, info.family, info.model) == ("AuthenticAMD", 26, 2)
    assert bool(info.quirks) == (is_turin and "avx512" in info.available)


def test_the_environment_sets_isa_and_threads():
    result = run("-m", "floatx", "info", FLOATX_ISA="Scalar", FLOATX_NUM_THREADS="3")
    lines = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert (lines["floatx"], lines["ISA"], lines["threads"]) == (fx.__version__, "scalar", "3")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("FLOATX_ISA", "sse2", "which is no ISA"),
        ("FLOATX_ISA", min(set(_cpu.ISAS) - set(fx.cpu_info().available)), "this CPU lacks"),
        ("FLOATX_NUM_THREADS", "0", "from 1 to 1024, not '0'"),
        ("FLOATX_NUM_THREADS", "many", "not 'many'"),
    ],
)
def test_a_bad_setting_is_an_error(name, value, message):
    result = run("-c", "import floatx", **{name: value})
    assert result.returncode and message in result.stderr and "ValueError" in result.stderr
    result = run("-m", "floatx", "info", **{name: value})
    (line,) = result.stderr.splitlines()
    assert result.returncode and line.startswith(f"floatx: {name}") and message in line


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_default_threads_follow_affinity():
    one_cpu = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run("-c", f"{one_cpu}; import floatx; print(floatx.cpu_info().threads)").stdout == "1\n"


def test_import_brings_no_heavy_package():
    heavy = "{'torch', 'cupy', 'rich', 'gguf', 'safetensors', 'dask', 'matplotlib'}"
    assert run("-c", f"import floatx, sys; print({heavy} & set(sys.modules))").stdout == "set()\n"
