"""The `rawcuda` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import rawcuda
from rawcuda.cli import debug, demo, keep

_COMMANDS = {"demo": demo, "debug": debug, "keep": keep}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rawcuda", description="The CUDA driver API for Python.")
    parser.add_argument("--version", action="version", version=f"rawcuda {rawcuda.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.configure(subparser)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except rawcuda.Error as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except KeyboardInterrupt:
        return 130
    print(f"rawcuda: {problem}", file=sys.stderr)
    return 1
