"""Print the folder of the Octave client, the C header or the sample kernels."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from rawcuda.shipped import ptx_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=["octave", "include", "kernels"])


def run(arguments: argparse.Namespace) -> None:
    package = Path(__file__).parents[1]
    folder = ptx_path("vector").parent if arguments.what == "kernels" else package / arguments.what
    # A shell or a build tool reads this, so it must be the path's own bytes, whatever the terminal shows.
    sys.stdout.buffer.write(os.fsencode(f"{folder}{os.linesep}"))
