"""The ISA and the thread count: what the machine offers and what the environment asks for."""

import operator
import os
import sys
from dataclasses import dataclass

from floatx import _cpu

MAX_THREADS = 1024

_ZEN5_QUIRK = "FP8 to bfloat16 prefers AVX2"


@dataclass(frozen=True)
class CpuInfo:
    """What `cpu_info` returns."""

    __module__ = "floatx"

    isa: str
    """The kernels in use: "scalar", "neon", "avx2" or "avx512"."""
    available: tuple[str, ...]
    vendor: str
    family: int
    model: int
    quirks: tuple[str, ...]
    """Exceptions to `isa` that hold on this CPU, unless FLOATX_ISA is set."""
    threads: int
    """The default for `threads=`."""


def cpu_info() -> CpuInfo:
    """Describes the processor, and how floatx uses it."""
    host = _cpu.host()
    return CpuInfo(
        isa=_cpu.active_isa(),
        available=tuple(isa for i, isa in enumerate(_cpu.ISAS) if host["isas"] >> i & 1),
        vendor=host["vendor"].decode(errors="replace"),
        family=host["family"],
        model=host["model"],
        quirks=(_ZEN5_QUIRK,) if host["fp8_to_bf16_prefers_avx2"] else (),
        threads=_default_threads,
    )


def thread_count(threads: int | None) -> int:
    """Checks a verb's `threads` argument."""
    if threads is None:
        return _default_threads
    if isinstance(threads, bool) or not hasattr(threads, "__index__"):
        raise TypeError(f"threads must be an integer or None, not {threads!r}")
    if not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    return operator.index(threads)


def _threads_from_environment() -> int:
    text = os.environ.get("FLOATX_NUM_THREADS", "").strip()
    if not text:
        usable = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        return min(usable or 1, MAX_THREADS)
    if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"FLOATX_NUM_THREADS must be from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


def _force_isa_from_environment() -> None:
    isa = os.environ.get("FLOATX_ISA", "").strip().lower()
    if not isa:
        return
    available = cpu_info().available
    if isa not in available:
        fault = "which this CPU lacks" if isa in _cpu.ISAS else "which is no ISA"
        raise ValueError(f"FLOATX_ISA is {isa!r}, {fault}; choose from {', '.join(available)}")
    _cpu.force_isa(isa)


def _is_command_line() -> bool:
    """Whether floatx is being imported as the program, by its script or by `python -m`."""
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else sys.argv[0]
    return os.path.basename(program) in ("floatx", "floatx.exe")


try:
    _default_threads = _threads_from_environment()
    _force_isa_from_environment()
except ValueError as error:
    if _is_command_line():  # whose `main` cannot catch what its import raises
        sys.exit(f"floatx: {error}")
    raise
