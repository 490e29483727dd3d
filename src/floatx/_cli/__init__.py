"""The command line. Each command is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import info

_COMMANDS = {"info": info}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="floatx", description="Works on low-bit tensors.")
    parser.add_argument("--version", action="version", version=f"floatx {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    try:
        _COMMANDS[arguments.command].run(arguments)
    except (OSError, ValueError) as error:
        print(f"floatx: {error}", file=sys.stderr)
        return 1
    return 0
