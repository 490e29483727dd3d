import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


class Emulator:
    """Runs pytest with the stand-in for CuPy, in a process that has AddressSanitizer."""

    def __init__(self, builds, sanitizer):
        self.builds, self.sanitizer = builds, sanitizer

    def run(self, *arguments, **variables):
        path = [HERE / "emulator", os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "LD_PRELOAD": self.sanitizer,
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
            "FLOATX_TEST_BUILDS": str(self.builds),
        }
        # With sys-level capture, a sanitizer's report still reaches us when it ends the process.
        command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "--tb=short"]
        return subprocess.run(
            [*command, *arguments],
            cwd=HERE / "cases",
            env=environment | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )


@pytest.fixture(scope="session")
def emulator(request):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs Linux and g++")
    # Without the second, the sanitizer cannot pass on PyTorch's exceptions.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return Emulator(request.config.cache.mkdir("cuda-emulator"), " ".join(libraries))


@pytest.fixture(scope="session")
def emulated_cases(emulator, tmp_path_factory):
    """The outcome of all cases, and a file with each module that they launched."""
    log = tmp_path_factory.mktemp("cuda") / "launched.jsonl"
    return emulator.run(FLOATX_TEST_LAUNCHED=str(log)), log
