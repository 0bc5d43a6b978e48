"""Print the folder of the Octave client, the C header or the sample kernels."""

from __future__ import annotations

import argparse
from pathlib import Path

from rawcuda.shipped import ptx_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=["octave", "include", "kernels"])


def run(arguments: argparse.Namespace) -> None:
    print(
        ptx_path("vector").parent
        if arguments.what == "kernels"
        else Path(__file__).parents[1] / arguments.what
    )
