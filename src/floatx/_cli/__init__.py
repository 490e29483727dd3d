"""The command line. Each command is a module with `add_arguments` and `run`."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from floatx._base.version import __version__

from . import compare, convert, evaluate, info, inspect
from .text import plain

_COMMANDS = {
    "convert": convert,
    "inspect": inspect,
    "compare": compare,
    "evaluate": evaluate,
    "info": info,
}
_OPEN_FILES = 10240  # the most that macOS grants


def main(argv: Sequence[str] | None = None) -> int:
    # Python has None for a stream that was closed before it started.
    sys.stdout, sys.stderr = (s or open(os.devnull, "w") for s in (sys.stdout, sys.stderr))  # noqa: SIM115
    parser = argparse.ArgumentParser(prog="floatx", description="Works on low-bit tensors.")
    parser.add_argument("--version", action="version", version=f"floatx {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    _allow_many_files()
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = _warn
            _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt as interrupt:
        _complain("interrupted", interrupt)
        return 128 + signal.SIGINT
    except (OSError, ValueError, ImportError, MemoryError) as error:
        _complain(_describe(error), error)
        return 1
    return 0


def _allow_many_files() -> None:
    """Each mapped shard holds a descriptor, and macOS starts a process with room for 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    print(f"floatx: warning: {plain(str(message))}", file=sys.stderr)


def _complain(message: str, error: BaseException) -> None:
    message = "; ".join([message, *getattr(error, "__notes__", ())])
    print(f"floatx: {plain(message)}", file=sys.stderr)
