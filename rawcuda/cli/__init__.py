"""The `rawcuda` command. Each subcommand is a module with `run(arguments) -> exit status`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import rawcuda
from rawcuda.cli import demo

_COMMANDS = {"demo": demo}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rawcuda", description="The CUDA driver API for Python.")
    parser.add_argument("--version", action="version", version=f"rawcuda {rawcuda.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__, description=command.__doc__).set_defaults(
            run=command.run
        )
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except rawcuda.Error as error:
        print(f"rawcuda: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
