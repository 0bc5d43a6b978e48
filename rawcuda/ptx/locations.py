"""Reads `.loc` directives, and finds the line of the user's own code that an instruction came from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from rawcuda.ptx.source import INTEGER, Source, parse_integer
from rawcuda.ptx.syntax import MAX_NESTING, Instruction, Location

_POSITION = rf"{INTEGER}\s++{INTEGER}\s++{INTEGER}"  # These are a file number, a line and a column.
LOC_DIRECTIVE = (
    rf"\.loc\s++(?P<position>{_POSITION})"
    rf"(?:\s*+,\s*+function_name\s++[^\s,+]++(?:\s*+\+\s*+{INTEGER})?)?"
    rf"(?:\s*+,\s*+inlined_at\s++(?P<caller>{_POSITION}))?"
)

# This matches the headers of the CUDA toolkit and of the system, and files that came with a Python package.
_LIBRARY_PATH = re.compile(
    r"/(?:targets/[^/]+|cuda(?:[-_]?(?:[\d.]+|toolkit))?|cuda/v?[\d.]+|clang/[\d.]+|usr|usr/local)"
    r"(?:/bin/\.\.)?/include/|/(?:site|dist)-packages/",
    re.IGNORECASE,
)


class LocationTracker:
    """Follows the `inlined_at` links between the `.loc` directives of one function.

    A directive names only the call that it was inlined at. If that call was itself inlined, the most recent
    directive for the call's position says where.
    """

    def __init__(self) -> None:
        self._chains: dict[tuple[int, ...], tuple[Location, ...]] = {}

    def resolve(self, directive: re.Match[str]) -> tuple[Location, ...]:
        """Return the location that a `LOC_DIRECTIVE` match gives, then those of the calls that led to it."""
        position, caller = _parse_position(directive["position"]), directive["caller"]
        chain: tuple[Location, ...] = (Location(*position[:2]),)
        if caller:
            call = _parse_position(caller)
            chain += self._chains.get(call, (Location(*call[:2]),))[-MAX_NESTING:]
        self._chains[position] = chain
        return chain


def describe_location(
    source: Source, files: Mapping[int, str], instruction: Instruction, callers: Iterable[Instruction] = ()
) -> str:
    """Return text such as `PTX line 52 (vector.cu:10): st.global.f32 [%rd7], %f4`.

    The source line is the innermost one in the user's own files, so that a fault inside `atomicAdd` is
    blamed on the line that calls it. `callers` are the call instructions on the stack, the innermost first.
    """
    lines = [
        f"{files.get(location.file, '?')}:{location.line}"
        for frame in (instruction, *callers)
        for location in (frame.location, *frame.inlined_at)
        if location and location.line
    ]
    own_lines = [line for line in lines if not _LIBRARY_PATH.search(re.sub(r"[\\/]+", "/", line))]
    origin = f" ({own_lines[0] if own_lines else lines[-1]})" if lines else ""
    return f"PTX line {instruction.line}{origin}: {source.line_text(instruction.line).rstrip(';')}"


def _parse_position(text: str) -> tuple[int, ...]:
    return tuple(map(parse_integer, text.split()))
