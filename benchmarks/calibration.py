"""Calibrated GGUF files against llama-quantize's of the same size: time, and KL in llama.cpp.

    python -m benchmarks.calibration MODEL MIX --calibration VALID.txt --texts TEST.txt CODE.txt

llama-imatrix gets the very passages that floatx takes from the text. llama.cpp's programs must be
on the PATH, in a native build for the times to mean anything. Each step keeps its result in the
folder, so a run carries on where the last stopped.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import floatx as fx
from floatx.calibrate import passages
from floatx.calibrate.text import tokenizer_of
from floatx.checkpoint import models
from floatx.checkpoint.contents import read_contents

from .file_quality import CONTEXT, kept, llama

SIDES = ("llama", "mix", "size", "own-text")


def timed(out: Path, step: Callable[[], object]) -> None:
    start = time.perf_counter()
    step()
    seconds = out.parent / f"{out.name.removeprefix('unfinished-')}.seconds"
    seconds.write_text(str(time.perf_counter() - start))


def seconds_of(*paths: Path) -> float:
    return sum(float(Path(f"{path}.seconds").read_text()) for path in paths)


class Trial:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.folder = arguments, arguments.folder / Path(arguments.model).name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.dense = kept(self.folder / "dense.gguf", lambda out: fx.convert(arguments.model, out))
        self.run = ("-c", CONTEXT, "-t", arguments.threads)

    def write_passages(self, out: Path) -> None:
        model = models.outline(read_contents(self.dense), models.Amendments()).model
        tokenizer, shape = tokenizer_of(self.dense), passages.shape_for(model, None)
        tokens = passages.from_file(self.arguments.calibration, tokenizer, model, shape)
        out.write_text(tokenizer.decode(tokens.flatten(), skip_special_tokens=True), "utf-8")

    def theirs(self) -> tuple[Path, float]:
        text, mix = kept(self.folder / "passages.txt", self.write_passages), self.arguments.mix
        measure = ("imatrix", "-m", self.dense, *self.run, "-f", text, "--no-ppl", "-o")
        imatrix = kept(
            self.folder / "imatrix.gguf", lambda out: timed(out, lambda: llama(*measure, out))
        )
        encode = ("quantize", "--imatrix", imatrix, self.dense)
        file = kept(
            self.folder / f"{mix}-llama.gguf",
            lambda out: timed(out, lambda: llama(*encode, out, mix, self.arguments.threads)),
        )
        return file, seconds_of(imatrix, file)

    def file(self, side: str) -> tuple[Path, float]:
        """With the seconds that it took."""
        if side == "llama":
            return self.theirs()
        text, mix = self.arguments.calibration, self.arguments.mix
        options = {
            "mix": ("--mix", mix, "--calibrate", text),
            "size": ("--size", self.theirs()[0].stat().st_size, "--calibrate", text),
            "own-text": ("--mix", mix, "--calibrate"),
        }[side]

        def convert(out: Path) -> None:
            words = ("convert", self.dense, out, *options, "--threads", self.arguments.threads)
            command = [sys.executable, "-m", "floatx", *map(str, words)]
            timed(out, lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

        file = kept(self.folder / f"{mix}-{side}.gguf", convert)
        return file, seconds_of(file)

    def divergence(self, file: Path, text: Path) -> list[float]:
        """Its mean, and the standard error of that."""
        judge, chunks = self.arguments.judge, self.arguments.chunks
        name = f"{text.stem}-{chunks}-{judge.parent.name if judge else 'path'}"
        run = (*self.run, "-b", CONTEXT, "-f", text, "--chunks", chunks, "--kl-divergence-base")
        logits = kept(
            self.folder / f"{name}.logits",
            lambda out: llama("perplexity", "-m", self.dense, *run, out, folder=judge),
        )

        def measure(out: Path) -> None:
            log = llama("perplexity", "-m", file, *run, logits, "--kl-divergence", folder=judge)
            found = re.search(r"Mean +KLD: +(\S+) +± +(\S+)", log)
            out.write_text(json.dumps([float(number) for number in found.groups()]))

        return json.loads(kept(self.folder / f"{name}-{file.stem}.json", measure).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", help="a folder or a Hub id")
    add("mix")
    add("--calibration", type=Path, required=True)
    add("--texts", type=Path, nargs="*", default=[], help="to judge on")
    add("--sides", nargs="*", choices=SIDES[1:], default=SIDES[1:3])
    add("--judge", type=Path, help="the folder of another build's llama-perplexity")
    add("--chunks", type=int, default=12, help=f"of {CONTEXT} tokens, whose second halves count")
    add("--threads", type=int, default=os.cpu_count())
    add("--folder", type=Path, default=Path("build/calibration"), help="empty it to start anew")
    arguments = parser.parse_args()

    trial = Trial(arguments)
    their_file, their_seconds = trial.theirs()
    for side in ("llama", *arguments.sides):
        file, seconds = trial.file(side)
        line = f"{file.stem:<16}{file.stat().st_size:>12,} bytes"
        line += f"{seconds:5.0f} s ({seconds / their_seconds:.2f}x)"
        for text in arguments.texts:
            (kl, error), (theirs, _) = (trial.divergence(f, text) for f in (file, their_file))
            line += f"; {text.stem} {kl:.5f} +- {error:.5f} ({kl / theirs:.2f}x)"
        print(line, flush=True)


if __name__ == "__main__":
    main()
