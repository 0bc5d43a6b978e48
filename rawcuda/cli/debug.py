"""Run an unchanged Python program in debug mode."""

from __future__ import annotations

import argparse
import ast
import codecs
import importlib.util
import os
import shutil
import sys
import zipfile
from pathlib import Path

from rawcuda.cli.options import printable
from rawcuda.errors import ArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    for flag, text in [
        ("--exact-views", "check each access against the very view that was passed, not its whole buffer"),
        ("--races", "report races between streams and, on the CPU driver, between threads"),
        ("--uninitialized", "on the CPU driver, report the use of values that were never written"),
        ("--all", "turn on --exact-views, --races and --uninitialized"),
    ]:
        parser.add_argument(flag, action="store_true", default=None, help=text)
    parser.add_argument(
        "--guard-pages",
        action="store_true",
        help="put unmapped memory right after each allocation, which also catches overruns in cubins",
    )
    parser.add_argument(
        "--guard-alignment",
        type=int,
        metavar="BYTES",
        help="the alignment of allocations under --guard-pages",
    )
    parser.add_argument(
        "--quarantine-bytes",
        type=int,
        metavar="BYTES",
        help="how much freed memory to withhold from reuse, to catch use after free",
    )
    parser.add_argument(
        "--launch-wait-ms",
        type=int,
        metavar="MS",
        help="how long to wait for each launch; a later wait reports the mistakes of a slower one",
    )
    parser.add_argument(
        "--no-check-kernels",
        dest="check_kernels",
        action="store_false",
        help="do not check the accesses of kernels",
    )
    parser.add_argument(
        "--no-leak-report", dest="leak_report", action="store_false", help="do not report leaks at exit"
    )
    parser.add_argument(
        "--no-cupti",
        dest="cupti",
        action="store_false",
        help="keep no history of other libraries' calls, which leaves CUPTI free for a profiler",
    )
    parser.add_argument("--trace", action="store_true", help="print each driver call")
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module by name, as python -m does"
    )
    parser.add_argument("program", metavar="SCRIPT.py")
    parser.add_argument("rest", metavar="ARGS", nargs=argparse.REMAINDER, help="the program's arguments")


def run(arguments: argparse.Namespace) -> None:
    """Replace this process with Python running the program, with RAWCUDA_DEBUG set from the options."""
    from rawcuda.debug.libraries import startup
    from rawcuda.debug.mode.options import Options

    if not arguments.is_module:
        _check_is_python(arguments.program)
    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in (*Options._fields, "all") and value is not None
    }
    command = [
        sys.executable,
        *(["-m"] if arguments.is_module else ["--"]),
        arguments.program,
        *arguments.rest,
    ]
    variables = {"RAWCUDA_DEBUG": Options.checked(given).as_text(), **startup.variables()}
    os.execve(sys.executable, command, os.environ | variables)


def _check_is_python(program: str) -> None:
    """Refuse an executable, for which Python would report a syntax error or a missing file."""
    path = Path(program)
    if path.is_file():
        kind = _foreign_kind(path)
    else:
        kind = "a command on the PATH" if not path.exists() and shutil.which(program) else None
    if kind:
        raise ArgumentError(
            f"{printable(program)} is {kind}, not a Python script; use `rawcuda debug SCRIPT.py` or "
            "`rawcuda debug -m MODULE`, or compute-sanitizer for a compiled program"
        )


def _foreign_kind(path: Path) -> str | None:
    """Say what kind of file this is, or return None if it is for Python to run."""
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith(importlib.util.MAGIC_NUMBER) or zipfile.is_zipfile(path):
        return None
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ArgumentError(f"{printable(str(path))} is in UTF-16, which Python cannot run; save it as UTF-8")
    if b"\0" in start:
        return "an executable or other binary file"
    if start.startswith(b"#!") and b"python" not in start.partition(b"\n")[0]:
        try:
            ast.parse(path.read_bytes())  # pip writes Python scripts that begin with #!/bin/sh.
        except (SyntaxError, ValueError):
            return "a script for another interpreter"
    return None
