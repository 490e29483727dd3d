"""Whole GGUF files from floatx and from llama-quantize, judged in llama.cpp.

    python -m benchmarks.file_quality --text TEST.txt --calibration OTHER.txt MODEL ...

The measure is llama-perplexity's mean KL divergence from the 16-bit file, in nats a token. Both
sides start from that file and get the same importance matrix, or none. llama.cpp's programs must be
on the PATH. Each step keeps its result in the folder, so a run carries on where the last stopped.
"""

import argparse
import json
import re
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

import floatx as fx

MIXES = ("Q5_K_M", "Q4_K_M", "IQ4_XS", "Q4_0", "Q3_K_M", "Q2_K")
CONTEXT, CALIBRATION_CHUNKS = 512, 8


def llama(program: str, *arguments: object, folder: Path | None = None) -> str:
    command = [str(Path(folder or "", f"llama-{program}")), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        unfinished.unlink(missing_ok=True)
        make(unfinished)
        unfinished.rename(path)
    return path


class Trial:
    """Of one model."""

    def __init__(self, model: str, arguments: argparse.Namespace) -> None:
        self.arguments, self.folder = arguments, arguments.folder / Path(model).name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.dense = self.kept("dense.gguf", lambda out: fx.convert(model, out))
        self.run = ("-c", CONTEXT, "-b", CONTEXT, "-t", arguments.threads)
        self.text = f"{arguments.text.stem}-{arguments.chunks}"
        options = ("-f", arguments.text, "--chunks", arguments.chunks, "--kl-divergence-base")
        self.logits = self.kept(
            f"{self.text}.logits",
            lambda out: llama("perplexity", "-m", self.dense, *self.run, *options, out),
        )

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        return kept(self.folder / name, make)

    def imatrix(self) -> Path:
        text = self.arguments.calibration
        options = ("-f", text, "--chunks", CALIBRATION_CHUNKS, "--no-ppl", "-o")
        return self.kept(
            f"{text.stem}.imatrix.gguf",
            lambda out: llama("imatrix", "-m", self.dense, *self.run, *options, out),
        )

    def divergence(self, side: str, mix: str, imatrix: Path | None) -> tuple[float, float]:
        """Its mean and the standard error of that."""

        def measure(out: Path) -> None:
            file, threads = out.with_suffix(".gguf"), self.arguments.threads
            file.unlink(missing_ok=True)
            if side == "floatx":
                fx.convert(self.dense, file, mix=mix, imatrix=imatrix, threads=threads)
            else:
                options = ("--imatrix", imatrix) if imatrix else ()
                llama("quantize", *options, self.dense, file, mix, threads)
            against = ("--kl-divergence", "--kl-divergence-base", self.logits)
            log = llama("perplexity", "-m", file, *self.run, *against)
            file.unlink()
            found = re.search(r"Mean +KLD: +(\S+) +± +(\S+)", log)
            out.write_text(json.dumps([float(number) for number in found.groups()]))

        name = f"{self.text}-{side}-{mix}-{imatrix.stem if imatrix else 'bare'}.json"
        return tuple(json.loads(self.kept(name, measure).read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a folder or a Hub id")
    add("--text", type=Path, required=True, help="to judge on")
    add("--calibration", type=Path, help="another text, to compare with importance too")
    add("--mixes", type=lambda names: names.split(","), default=MIXES, metavar="MIX,...")
    add("--chunks", type=int, default=4, help=f"of {CONTEXT} tokens, whose second halves count")
    add("--threads", type=int, default=fx.cpu_info().threads)
    add("--folder", type=Path, default=Path("build/file-quality"), help="empty it to start anew")
    arguments = parser.parse_args()

    ratios: dict[str, list[float]] = {}
    for model in arguments.models:
        trial = Trial(model, arguments)
        for imatrix in (None, trial.imatrix()) if arguments.calibration else (None,):
            kind = "importance" if imatrix else "bare"
            for mix in arguments.mixes:
                ours, theirs = (trial.divergence(s, mix, imatrix) for s in ("floatx", "llama"))
                ratios.setdefault(kind, []).append(ratio := ours[0] / theirs[0])
                print(
                    f"{trial.folder.name:<24}{mix:<9}{kind:<11}",
                    "floatx {:.4f} +- {:.4f}, llama-quantize {:.4f} +- {:.4f},".format(
                        *ours, *theirs
                    ),
                    f"ratio {ratio:.2f}",
                    flush=True,
                )
    for kind, found in ratios.items():
        print(
            f"{kind}: geometric mean {statistics.geometric_mean(found):.2f}, worst {max(found):.2f}"
        )


if __name__ == "__main__":
    main()
