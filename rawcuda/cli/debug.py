"""Run an unchanged Python program in debug mode."""

from __future__ import annotations

import argparse
import os
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--guard-pages",
        action="store_true",
        help="end each allocation against unmapped addresses, for cubins",
    )
    parser.add_argument(
        "--guard-alignment", type=int, metavar="BYTES", help="keep guarded allocations this aligned"
    )
    parser.add_argument(
        "--quarantine-bytes", type=int, metavar="BYTES", help="how much freed memory to hold back"
    )
    parser.add_argument(
        "--no-check-kernels", dest="check_kernels", action="store_false", help="leave PTX as it is"
    )
    parser.add_argument(
        "--no-leak-report", dest="leak_report", action="store_false", help="say nothing at exit"
    )
    parser.add_argument("--trace", action="store_true", help="print each driver call")
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the program is a module, as for python -m"
    )
    parser.add_argument("program", metavar="SCRIPT.py")
    parser.add_argument("rest", metavar="ARGS", nargs=argparse.REMAINDER, help="the program's own")


def run(arguments: argparse.Namespace) -> None:
    from rawcuda.debug.mode.options import Options

    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in Options._fields and value is not None
    }
    command = [
        sys.executable,
        *(["-m"] if arguments.is_module else ["--"]),
        arguments.program,
        *arguments.rest,
    ]
    os.execve(sys.executable, command, os.environ | {"RAWCUDA_DEBUG": Options.checked(given).as_text()})
