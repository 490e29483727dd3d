"""The cases of cases/ on the emulator, and proof that it notices broken kernels."""

import json
import re
from pathlib import Path

import pytest

import floatx as fx

pytestmark = pytest.mark.xdist_group("cuda")  # to share `emulated_cases`

SOURCES = Path(fx.__file__).parent / "cuda"
ENCODER = (SOURCES / "ops/tcq/tcq_encode.cu").read_text()
BARRIERS = [found.start() for found in re.finditer(r"__syncwarp\(\);", ENCODER)]


def test_every_case_equals_the_cpu(emulated_cases):
    outcome, log = emulated_cases
    assert outcome.returncode == 0, outcome.stdout
    launched = {json.loads(line)[0] for line in log.read_text().splitlines()}
    assert launched >= {path.stem for path in SOURCES.rglob("*.cu")}


def run_mutant(emulator, folder, kernel, code, case):
    (folder / f"{kernel}.cu").write_text(code)
    outcome = emulator.run(case, FLOATX_TEST_MUTANTS=str(folder))
    assert outcome.returncode != 0
    return outcome.stdout


@pytest.mark.parametrize("start", BARRIERS)
def test_the_encoder_needs_each_syncwarp(start, emulator, tmp_path):
    code = ENCODER[:start] + ENCODER[start:].removeprefix("__syncwarp();")
    output = run_mutant(emulator, tmp_path, "tcq_encode", code, "check_trellis.py::test_options")
    assert "differ, first at" in output
    # In float32 a ballot follows the last barrier, and on the emulator that orders memory too.
    assert ("2 failed" if start == max(BARRIERS) else "4 failed") in output


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("number >= n_rows", "number >= n_rows + 9", "heap-buffer-overflow"),
        ("(JIT_ALIGNMENT == 4) *(uint32_t *)to", "(1) *(uint32_t *)(to + 1)", "misaligned address"),
        ("uint64_t n_rows", "uint32_t n_rows", "does not take arguments"),
    ],
)
def test_faults_that_a_gpu_may_hide_are_reported(right, wrong, report, emulator, tmp_path):
    code = (SOURCES / "ops/set_rows/put_rows.cu").read_text()
    assert right in code
    case = "check_set_rows.py::test_encoded_rows_are_copied[uint8-options1]"
    assert report in run_mutant(emulator, tmp_path, "put_rows", code.replace(right, wrong), case)
