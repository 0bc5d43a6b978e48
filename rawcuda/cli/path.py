"""Print the folder of the Octave client, for addpath, or of the C header, for -I."""

from __future__ import annotations

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=["octave", "include"])


def run(arguments: argparse.Namespace) -> None:
    print(Path(__file__).parents[1] / arguments.what)
