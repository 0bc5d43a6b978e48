"""The `rawcuda` command.

Each subcommand is a module. Its docstring is its help text, `configure(parser)` adds its arguments, and
`run(arguments)` carries it out and may return an exit status.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import rawcuda
from rawcuda.cli import debug, demo, doctor, inspect, keep, options, path, run, serve, values

_COMMANDS = [demo, doctor, inspect, run, debug, keep, serve, path]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A failure is reported in one line on standard error."""
    _prepare_output_streams()
    try:
        try:
            arguments = _parse(sys.argv[1:] if argv is None else argv)
            return int(arguments.run(arguments) or 0)
        finally:
            _flush_standard_output()
    except rawcuda.Error as error:
        problem = str(error)
    except BrokenPipeError:  # The reader has all that it wants, as under `| head`.
        return 1
    except MemoryError as error:
        problem = f"the host is out of memory: {error}"
    except OSError as error:
        problem = f"{options.printable(str(error.filename))}: " if error.filename else ""
        problem += error.strerror or str(error)
    except KeyboardInterrupt:
        return 130
    options.print_error(problem)
    return 1


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rawcuda",
        description="The CUDA driver API for Python.",
        epilog="The exit status is 0 for success, 1 for a failure, 2 for bad usage and 130 after Ctrl-C.",
    )
    parser.add_argument("--version", action="version", version=f"rawcuda {rawcuda.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.configure(subparser)
    if argv and argv[0] == "run":
        argv = [*map(values.escape_negative_number, argv)]
    arguments, others = parser.parse_known_args(argv)
    # argparse leaves over the kernel arguments that follow an option.
    if unknown := [word for word in others if word.startswith("--") or "values" not in arguments]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if others:
        arguments.values += others
    return arguments


def _prepare_output_streams() -> None:
    """Let `print` work if a stream was closed, or if the terminal cannot encode a name."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _flush_standard_output() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again at exit, and would report the same failure as an ignored exception.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise OSError(error.errno, error.strerror, "standard output") from None
