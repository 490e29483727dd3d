"""Show the version, the CPU and the kernels in use."""

import argparse

from floatx._base.version import __version__
from floatx._interop.runtime import cpu_info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes none."""


def run(arguments: argparse.Namespace) -> None:
    cpu = cpu_info()
    model = f", family {cpu.family}, model {cpu.model}" if cpu.family else ""
    print(f"floatx     {__version__}")
    print(f"CPU        {cpu.vendor}{model}")
    print(f"ISA        {cpu.isa}")
    print(f"available  {', '.join(cpu.available)}")
    print(f"quirks     {'; '.join(cpu.quirks) or 'none'}")
    print(f"threads    {cpu.threads}")
