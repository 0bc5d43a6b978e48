"""The `rawcuda` command. Each subcommand is a module with `run(arguments) -> exit status`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import rawcuda
from rawcuda.cli import demo
from rawcuda.raw.loader import DRIVERS

_COMMANDS = {"demo": demo}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rawcuda", description="The CUDA driver API for Python.")
    parser.add_argument("--version", action="version", version=f"rawcuda {rawcuda.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.add_argument(
            "--driver",
            choices=DRIVERS,
            default=os.environ.get("RAWCUDA_DRIVER") or "auto",
            help="by default RAWCUDA_DRIVER, or else auto: the GPU if there is one, and the CPU if not",
        )
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        print(f"rawcuda: using {rawcuda.raw.load(arguments.driver).driver.location}", file=sys.stderr)
        return int(arguments.run(arguments))
    except rawcuda.Error as error:
        print(f"rawcuda: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
