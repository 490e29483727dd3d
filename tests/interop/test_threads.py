import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import floatx as fx
from oracles import sample
from support import assert_same_bits, rounded


@pytest.fixture(scope="module")
def case():
    """Large enough to be shared among threads."""
    return sample("nvfp4", 1100, 1024, np.random.default_rng(0))


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
def test_any_thread_count(case, threads):
    assert_same_bits(fx.dequantize(case.q, threads=threads), case.expected)


def test_many_python_threads_share_one_qarray(case):
    q, expected = case.q, rounded(case.expected, "bfloat16")

    def work(threads):
        assert_same_bits(fx.dequantize(q, dtype="bfloat16", threads=threads), expected)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, [1, 2, 3, 8] * 12))


def test_the_gil_is_released(case):
    """With switching all but off, another thread runs only if the call lets go of the GIL."""
    q, out, ran = case.q, np.empty_like(case.expected), []
    fx.dequantize(q, out=out)
    go = threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(fx.dequantize(q, out=out, threads=1) is out and ran for _ in range(20000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_in_mid_call_has_threads_of_its_own(case):
    q, stop = case.q, threading.Event()

    def keep_busy():
        while not stop.is_set():
            fx.dequantize(q, threads=3)

    def in_child():
        assert_same_bits(fx.dequantize(q, threads=3), case.expected)

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(4):
            child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
            child.start()
            child.join(120)
            assert child.exitcode == 0
    finally:
        stop.set()
        busy.join()


def test_flush_to_zero_is_neither_obeyed_nor_disturbed(isa):
    torch = pytest.importorskip("torch")
    codes = np.full((1024, 1024), 0x38, np.uint8)
    subnormal = np.uint32([3]).view(np.float32)
    q = fx.QArray(codes, "float8_e4m3fn", scale=subnormal)
    if not torch.set_flush_denormal(True):
        pytest.skip("PyTorch cannot set the mode here")
    try:
        bits = fx.dequantize(q, threads=2).view(np.uint32)
        still_flushing = (subnormal * np.float32(1)).view(np.uint32) == 0
    finally:
        torch.set_flush_denormal(False)
    assert (bits == 3).all() and still_flushing


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["iq2_xxs", "tcq3"])
def test_ctrl_c_stops_a_search(name, threads, rng):
    """Signals that wait for a call to end are merged, so five get through only in mid-call."""
    x = np.broadcast_to(rng.standard_normal(4096, np.float32), (2**16, 4096))
    cache, calls = fx.zeros(x.shape, name), itertools.count(1)

    def handler(_, frame):
        if frame.f_code.co_name == "encode" and next(calls) == 5:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            fx.set_rows(cache, np.arange(len(x)), x, threads=threads)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert not cache.data.any()
    assert fx.quantize(x[:2], name, threads=threads).data.any()


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="its frames are larger")
def test_every_kernel_fits_a_small_stack():
    """With the widest ISA, whose vectors take the most room."""
    script, path = Path(__file__).with_name("small_stack.py"), os.pathsep.join(sys.path)
    run = subprocess.run(
        [sys.executable, script], env=os.environ | {"PYTHONPATH": path}, capture_output=True
    )
    assert run.returncode == 0, (run.stdout.split()[-1:], run.stderr)
