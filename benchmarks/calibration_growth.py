"""How calibration's time and memory grow, on random models with Llama 3's proportions.

python -m benchmarks.calibration_growth TEXT.txt
"""

import sys
import tempfile
from pathlib import Path

from .bench_models import run, write_random_llama

CASES = [(1024, 1, 4096), (1024, 4, 4096), (1024, 12, 4096), (1024, 4, 8192), (4096, 1, 4096)]
"""Width, blocks and tokens."""


def main(text: str) -> None:
    for width, n_blocks, n_tokens in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            (model := Path(scratch, "model")).mkdir()
            write_random_llama(model, n_blocks, width, width * 7 // 2)
            options = ("--mix", "Q4_K_M", "--calibrate", text, "--calibration-tokens", n_tokens)
            command = (sys.executable, "-m", "floatx", "convert", model, Path(scratch, "out.gguf"))
            seconds, peak = run(*command, *options)
        print(f"{width=} {n_blocks=} {n_tokens=}: {seconds:.0f} s, {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
