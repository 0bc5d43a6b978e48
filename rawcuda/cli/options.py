"""The options and the printing functions that several commands share."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import rawcuda
from rawcuda.raw.loader import DRIVERS


def add_driver(parser: argparse.ArgumentParser, default: str = "auto") -> None:
    parser.add_argument(
        "--driver",
        choices=DRIVERS,
        default=os.environ.get("RAWCUDA_DRIVER") or default,
        help=f"auto uses a GPU if there is one, or else the CPU (default: RAWCUDA_DRIVER, or {default})",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    add_driver(parser)
    parser.add_argument(
        "--device", type=int, default=0, metavar="N", help="the device's ordinal (default: 0)"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def chosen_driver(arguments: argparse.Namespace) -> rawcuda.raw.Driver:
    """Load the driver that --driver names. For `auto`, say on standard error which one that is."""
    driver = rawcuda.raw.load(arguments.driver).driver
    if arguments.driver == "auto":
        print(f"rawcuda: using {driver.location}", file=sys.stderr)
    return driver


def add_debug(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--debug", action="store_true", help="check every memory access of the kernels")


def open_context(arguments: argparse.Namespace) -> rawcuda.Context:
    """Open the context that --device, --driver and, if the command has it, --debug ask for."""
    driver = chosen_driver(arguments)
    if getattr(arguments, "debug", False):
        driver = rawcuda.debug.Debugger(driver)
    return rawcuda.Context(arguments.device, driver=driver)


def printable(text: str) -> str:
    """Return a user's text as it is, or quoted if it has a line break, an escape code or outer spaces."""
    return text if text.isprintable() and text == text.strip() else repr(text)


def print_error(problem: object) -> None:
    print(f"rawcuda: {problem}", file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print rows of equal length in left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())
