"""Runs benchmarks and prints each figure with its ratios.

A suite is a module `bench_<name>.py` whose `CASES` are functions that yield Results.
"""

import argparse
import dataclasses
import importlib
import json
from pathlib import Path

import floatx as fx

from . import report
from .harness import Result

SUITES = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE[.CASE]", help=", ".join(SUITES))
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--chart", type=Path, help="draw the chart here, if all suites are run")
    arguments = parser.parse_args()

    cpu = fx.cpu_info()
    machine = f"{cpu.vendor} family {cpu.family} model {cpu.model}, {cpu.isa}"
    print(machine, report.HEADING, sep="\n")
    results: dict[str, list[Result]] = {}
    for name in arguments.suites or [suite for suite in SUITES if suite != "cuda"]:
        suite, _, only = name.partition(".")
        print(f"\n[{name}]")
        for case in importlib.import_module(f".bench_{suite}", __package__).CASES:
            if only in ("", case.__name__):
                for result in case():
                    print(*report.rows(result), sep="\n", flush=True)
                    results.setdefault(suite, []).append(result)
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        record = {"cpu": cpu, "results": results}
        arguments.json.write_text(json.dumps(record, indent=1, default=dataclasses.asdict))
    if arguments.chart and not arguments.suites:
        report.draw(results, machine, arguments.chart)


main()
