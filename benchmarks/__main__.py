"""Runs benchmarks and prints each figure with its ratios.

A suite is a module `bench_<name>.py` whose `CASES` are functions that yield Results.
"""

import argparse
import dataclasses
import importlib
import json
from pathlib import Path

import floatx as fx

from .harness import Result

SUITES = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))


def describe(result: Result) -> str:
    ours = next(iter(result.speeds.values()))
    against = []
    for name, ratio in result.ratios().items():
        target = result.targets.get(name)
        verdict = (
            f" [target {target:g}x: {'met' if ratio >= target else 'MISSED'}]" if target else ""
        )
        against.append(f"{ratio:.2f}x {name} ({result.speeds[name]:.3g}){verdict}")
    return f"{result.case:<44} {ours:7.3g} {result.unit}  {'; '.join(against)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE[.CASE]", help=", ".join(SUITES))
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()

    cpu = fx.cpu_info()
    print(f"{cpu.vendor} family {cpu.family} model {cpu.model}, {cpu.isa}")
    records = []
    for name in arguments.suites or SUITES:
        suite, _, only = name.partition(".")
        for case in importlib.import_module(f".bench_{suite}", __package__).CASES:
            if only in ("", case.__name__):
                for result in case():
                    print(describe(result), flush=True)
                    records.append({"suite": suite, **dataclasses.asdict(result)})
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        report = {"cpu": dataclasses.asdict(cpu), "results": records}
        arguments.json.write_text(json.dumps(report, indent=1))


main()
