"""Options that several commands have."""

from __future__ import annotations

import argparse
import os
import sys

import rawcuda
from rawcuda.raw.loader import DRIVERS


def add_driver(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--driver",
        choices=DRIVERS,
        default=os.environ.get("RAWCUDA_DRIVER") or "auto",
        help="by default RAWCUDA_DRIVER, or else auto: the GPU if there is one, and the CPU if not",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    add_driver(parser)
    parser.add_argument(
        "--device", type=int, default=0, metavar="N", help="the device's ordinal (default: 0)"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def chosen_driver(arguments: argparse.Namespace) -> rawcuda.raw.Driver:
    """When the choice was left to us, say what it was."""
    driver = rawcuda.raw.load(arguments.driver).driver
    if arguments.driver == "auto":
        print(f"rawcuda: using {driver.location}", file=sys.stderr)
    return driver
