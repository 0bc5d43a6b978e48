"""The `rawcuda` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import rawcuda
from rawcuda.cli import debug, demo, doctor, inspect, keep, path, run, serve

_COMMANDS = [demo, doctor, inspect, run, debug, keep, serve, path]


def main(argv: Sequence[str] | None = None) -> int:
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
    arguments, others = parser.parse_known_args(argv)
    # argparse cannot take a kernel's arguments on both sides of an option, nor one such as -1e-3.
    if unknown := [word for word in others if word.startswith("--") or "values" not in arguments]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if others:
        arguments.values += others
    try:
        return int(arguments.run(arguments) or 0)
    except rawcuda.Error as error:
        problem = str(error)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except MemoryError as error:
        problem = f"the host is out of memory: {error}"
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except KeyboardInterrupt:
        return 130
    print(f"rawcuda: {problem}", file=sys.stderr)
    return 1
