"""NVRTC compiles what the emulated cases launched, with the options that CuPy adds.

Compiling all of it takes many minutes, so unless FLOATX_TEST_EXHAUSTIVE is set, `chosen` picks.
"""

import ctypes
import importlib.metadata
import io
import itertools
import json
import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import floatx as fx
from floatx._registry.formats import FORMAT_IDS

cupy = pytest.importorskip("cupy", reason="CuPy is not installed (it needs no GPU here)")
compiler = cupy.cuda.compiler

pytestmark = pytest.mark.xdist_group("cuda")  # to share `emulated_cases`

SOURCES = Path(fx.__file__).parent / "cuda"
KERNELS = sorted(path.stem for path in SOURCES.rglob("*.cu"))
ARCHITECTURES = ("80", "90", "120")
PACKED_TABLES = ("iq2_k", "iq3_k", "iq4_k")
FORMATS = list(FORMAT_IDS)


def as_cupy_would(code, options, arch):
    """Follows RawModule's own path up to the compiler, and returns what arrives there."""

    class Arrived(Exception):
        pass

    def arrive(program, options, log_stream=None):
        raise Arrived(program.src, options)

    with (
        mock.patch.object(compiler._NVRTCProgram, "compile", arrive),
        mock.patch.object(compiler, "_preprocess", return_value=""),
        mock.patch.object(compiler, "_get_arch", return_value=arch),
        mock.patch.object(  # memoised for each device, which takes a driver
            compiler, "_get_arch_for_options_for_nvrtc", return_value=(f"-arch=sm_{arch}", "cubin")
        ),
        mock.patch.dict(os.environ, CUPY_CACHE_IN_MEMORY="1"),
        pytest.raises(Arrived) as arrived,
    ):
        cupy._core.core.compile_with_cache(code, tuple(options), prepend_cupy_headers=False)
    return arrived.value.args


def compiled(code, options, arch):
    """The PTX, the cubin and the assembler's report."""
    code, options = as_cupy_would(code, options, arch)
    program, log = compiler._NVRTCProgram(code, "kernel.cu", method="cubin"), io.StringIO()
    cubin, _ = program.compile((*options, "--ptxas-options=-v"), log)
    return compiler.nvrtc.getPTX(program.ptr).decode(), cubin, log.getvalue()


def constants(options):
    pairs = (o.removeprefix("-DJIT_").split("=") for o in options if o.startswith("-DJIT_"))
    return {name: int(value) for name, value in pairs}


def is_hot(kernel, options):
    """All is, but rows or blocks of ragged length, and encoding from another quantised format."""
    given = constants(options)
    if "FORMAT" not in given:
        return True
    is_dense = fx.formats()[FORMATS[given["FORMAT"]]].family == "dense"
    is_whole = given["WHOLE_QUADS"] and given.get("TARGET_WHOLE_QUADS", True)
    return is_whole and (is_dense or kernel.startswith(("decode", "linear", "embedding_bag")))


def features(kernel, options):
    """The values of a module's constants. A format counts only in a hot module."""
    for name, value in constants(options).items():
        if name == "FORMAT":
            format = fx.formats()[FORMATS[value]]
            is_apart = kernel == "decode" or (kernel == "linear" and format.name in PACKED_TABLES)
            if is_hot(kernel, options):
                yield format.name if is_apart else format.family
        elif not re.search("SCALE|BIAS|ZERO|ALIGNMENT|LANES|SHARING|RUN", name):
            yield name, value
        else:  # absent, the least, or anything else
            yield name, min(value, 2)


def chosen(kernel, modules):
    """Few modules that between them have every feature."""
    if os.environ.get("FLOATX_TEST_EXHAUSTIVE"):
        return modules
    picks, missing = [], {module: set(features(kernel, module[1])) for module in modules}
    while any(missing.values()):
        picks.append(max(missing, key=lambda module: len(missing[module])))
        missing = {module: lacks - missing[picks[-1]] for module, lacks in missing.items()}
    return picks or modules[:1]


@pytest.fixture(scope="module")
def launched(emulated_cases):
    modules = {}
    for name, code, options in map(json.loads, emulated_cases[1].read_text().splitlines()):
        modules.setdefault(name, []).append((code, tuple(options)))
    return modules


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_neither_spill_nor_flush(kernel, launched):
    modules = chosen(kernel, launched[kernel])
    jobs = zip(modules, itertools.cycle(ARCHITECTURES))
    if kernel == "tcq_encode":  # the one that is short of registers
        jobs = itertools.product(modules, ARCHITECTURES)
    for (code, options), arch in dict.fromkeys([*((modules[0], a) for a in ARCHITECTURES), *jobs]):
        ptx, _, log = compiled(code, options, arch)
        note = f"sm_{arch} {' '.join(options)}\n{log}"
        assert f".entry {kernel}(" in ptx, note
        assert "warning" not in log, note
        if is_hot(kernel, options):
            assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, note
        assert not re.findall(r"\S*\.ftz\S*", ptx), note
        assert not re.findall(r"\bbar(?:rier)?\.(?!warp)\S*", ptx), note


def test_turing_and_the_baselines_compile(launched):
    for kernel in ("decode", "tcq_encode", "linear"):
        assert ".ftz" not in compiled(*launched[kernel][0], "75")[0]
    for module, arch in zip(dict.fromkeys(launched["encode"]), itertools.cycle(ARCHITECTURES)):
        assert " 0 bytes spill stores" in compiled(*module, arch)[2]


def test_the_oldest_nvrtc_compiles_every_kernel(launched):
    """That of CUDA 12.0, which CuPy for CUDA 13 cannot load."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("NVRTC 12.0 is not installed; it exists for x86-64 only")
    *_, nvrtc = (ctypes.CDLL(f.locate()) for f in sorted(files, key=str) if ".so." in f.name)

    def check(kernel):
        with_int8 = [module for module in launched[kernel] if "-DJIT_INT8=1" in module[1]]
        code, options = as_cupy_would(*(with_int8 or launched[kernel])[0], "80")
        options = [
            o.encode()
            for o in options
            if o.startswith(("-D", "--", "-ftz", "-arch")) or "floatx" in o
        ]
        program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), None, 0, None, None)
        status = nvrtc.nvrtcCompileProgram(
            program, len(options), (ctypes.c_char_p * len(options))(*options)
        )
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == 0, log.value.decode()

    with ThreadPoolExecutor(1) as apart:  # this NVRTC leaves its thread in the ASCII locale
        list(apart.map(check, KERNELS))


def test_a_bag_finds_its_rows_without_a_loop_over_axes(launched):
    """That took 2,200 instructions, between which the loads of four rows could not overlap."""
    wanted = {"FORMAT": FORMAT_IDS["rowwise4"], "MODE": 0}.items()
    module = next(m for m in launched["embedding_bag"] if wanted <= constants(m[1]).items())
    assert len(elf_sections(compiled(*module, "90")[1])[".text.embedding_bag"]) < 600 * 16


def test_cupy_does_flush_ordinary_arithmetic():
    code = 'extern "C" __global__ void square(float *x) { *x *= *x; }'
    assert "mul.ftz.f32" in compiled(code, ["--ftz=false"], "90")[0]


def test_inline_ptx_is_the_instruction_that_its_name_says():
    """The emulator replaces ptx.cuh. Each function must give the machine code of CUDA's own."""
    twins = [
        ("float", "add(a, b)", "__fadd_rn(a, b)"),
        ("float", "subtract(a, b)", "__fsub_rn(a, b)"),
        ("float", "multiply(a, b)", "__fmul_rn(a, b)"),
        ("float", "divide(a, b)", "__fdiv_rn(a, b)"),
        ("float", "fmadd(a, b, c)", "__fmaf_rn(a, b, c)"),
        ("float", "square_root(a)", "__fsqrt_rn(a)"),
        ("float", "log2(a)", "__log2f(a)"),
        ("uint32_t", "dot_of_bytes(u, v, u ^ v)", "__dp4a(u, v, u ^ v)"),
        ("int", "dot_of_signed_bytes(u, v, u ^ v)", "__dp4a((int)u, (int)v, (int)(u ^ v))"),
        ("uint32_t", "to_bits(a)", "__float_as_uint(a)"),
        ("int", "to_i32(a)", "__float2int_rn(a)"),
        ("double", "to_f64(a)", "a"),
        ("float", "from_f64(wide)", "__double2float_rn(wide)"),
        ("float", "from_f64_toward_zero(wide)", "__double2float_rz(wide)"),
        ("uint16_t", "to_f16(a)", "__half_as_ushort(__float2half_rn(a))"),
        ("float", "from_f16(bits)", "__half2float(__ushort_as_half(bits))"),
        ("uint32_t", "to_f16_pair(a, b)", "word(__floats2half2_rn(a, b))"),
        ("uint32_t", "to_bf16_pair(a, b)", "word(__floats2bfloat162_rn(a, b))"),
        ("uint32_t", "e4m3_to_f16_pair(bits)", "word(__nv_cvt_fp8x2_to_halfraw2(bits, __NV_E4M3))"),
    ]
    defined = re.findall(r"FX_INLINE \w+ (\w+)", (SOURCES / "lanes/ptx.cuh").read_text())
    # `less` has no intrinsic, and the operator compiles to the opposite comparison.
    assert {*defined} == {"less", *(ours.partition("(")[0] for _, ours, _ in twins)}

    code = '#include <cuda_fp8.h>\n#include "lanes/ptx.cuh"\n'
    code += "template <typename T> uint32_t word(T x) { return *(uint32_t *)&x; }\n"
    parameters = "float a, float b, float c, double wide, uint16_t bits, uint32_t u, uint32_t v"
    for i, (result, ours, theirs) in enumerate(twins):
        for name, value in ((f"ours{i}", f"ptx::{ours}"), (f"theirs{i}", theirs)):
            code += f'extern "C" __global__ void {name}({result} *out, {parameters})'
            code += f"{{ *out = {value}; }}\n"
    _, options = as_cupy_would(code, [f"-I{SOURCES}", f"-I{SOURCES.parent / 'include'}"], "90")
    program = compiler._NVRTCProgram(code, "twins.cu", method="cubin")
    sections = elf_sections(program.compile(tuple(o for o in options if o != "-ftz=true"))[0])
    assert not [
        twin
        for i, twin in enumerate(twins)
        if sections[f".text.ours{i}"] != sections[f".text.theirs{i}"]
    ]


def elf_sections(elf):
    (table,), (size, count, names) = (
        struct.unpack_from("Q", elf, 40),
        struct.unpack_from("3H", elf, 58),
    )
    headers = [struct.unpack_from("I20xQQ", elf, table + i * size) for i in range(count)]
    strings = elf[headers[names][1] :]
    return {
        strings[name : strings.index(0, name)].decode(): elf[start : start + length]
        for name, start, length in headers
    }
