"""What goes into a compilation, and what comes out of it."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rawcuda.core.loading.image import read_source
from rawcuda.core.loading.loaded_module import CompilerReport
from rawcuda.errors import ArgumentError, CompileError
from rawcuda.text import describe


class Request(NamedTuple):
    """Everything that decides a compilation's result, apart from the compiler and the headers."""

    name: str  # The compiler's log calls the source by this name.
    text: bytes
    folder: str | None  # This is the folder of a source file, which is searched for headers.
    options: tuple[str, ...]
    instances: tuple[str, ...]
    architecture: int | None = None  # This is the device's, such as 90. An `-arch` option overrides it.
    wants_cubin: bool = False
    wants_c_types: bool = False  # This asks for the parameter types of `extern "C"` kernels.


class Compiled(NamedTuple):
    """The result of a compilation. The kinds of code that the options did not ask for are empty."""

    ptx: bytes
    cubin: bytes
    lto_ir: bytes
    report: CompilerReport


def read_request(source: object, options: Sequence[str], instances: Sequence[str]) -> Request:
    """Check a user's arguments, and read the source if it is a file."""
    checked = _strings("options", options), _strings("instances", instances)
    if isinstance(source, os.PathLike):
        name, text = os.fsdecode(source), read_source(source)[1]
        folder = os.fspath(Path(name).absolute().parent)
    elif not isinstance(source, str):
        raise ArgumentError(f"the source is text as a str, or a file as a Path; got {describe(source)}")
    elif source.endswith((".cu", ".cuh")) and "\n" not in source:
        raise ArgumentError(f"a str is taken as source text; for a file, pass Path({source!r})")
    else:
        name, text, folder = "source.cu", source.encode(errors="backslashreplace"), None
    if b"\0" in text:
        raise CompileError(f"cannot compile {name}: it has zero bytes, as UTF-16 does; save it as UTF-8")
    # NVRTC refuses a byte-order mark, and does not end a line at a carriage return alone.
    text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return Request(name, text, folder, *checked)


def _strings(parameter: str, values: Sequence[str]) -> tuple[str, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        given = "one str" if isinstance(values, str) else describe(values)
        raise ArgumentError(f"{parameter} takes a list of str, not {given}")
    try:
        encoded = [os.fsencode(value) for value in values]
    except (TypeError, UnicodeError) as error:
        raise ArgumentError(f"{parameter} takes a list of str: {error}") from None
    if any(b"\0" in string for string in encoded):
        raise ArgumentError(f"{parameter} has a str with a zero byte, at which NVRTC would cut it short")
    return tuple(map(os.fsdecode, encoded))
