"""Formats what a kernel prints. Like a GPU's driver, it gives each conversion to the host's C library."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Callable
from typing import Any

_CONVERSION = re.compile(
    rb"%(?P<layout>[-+ #0]*(?:\*|\d*)(?:\.(?:\*|\d*))?)"
    rb"(?P<size>hh|h|ll|l|z|j|t)?(?P<type>[diouxXcfFeEgGaAsp%])"
)
# This is CPython's portable name for the C library's snprintf. Only its fixed parameters are declared.
_snprintf = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p)(
    ("PyOS_snprintf", ctypes.pythonapi)
)


class Formatter:
    """Formats one call of printf. Its arguments are at `address`, each aligned to its own size."""

    def __init__(
        self, address: int, read_bytes: Callable[[int, int], bytes], read_string: Callable[[int], bytes]
    ) -> None:
        self.argument_count = 0
        self._address = address
        self._read_bytes = read_bytes
        self._read_string = read_string

    def format(self, template: bytes) -> bytes:
        return _CONVERSION.sub(self._convert, template)

    def _convert(self, conversion: re.Match[bytes]) -> bytes:
        layout, size, letter = conversion.groups(b"")
        if letter == b"%":
            return b"%"
        arguments: list[object] = [self._take("i") for _ in range(layout.count(b"*"))]
        value: object
        if letter in b"fFeEgGaA":
            size, value = b"", ctypes.c_double(self._take("d"))
        elif letter == b"s":
            size, value = b"", self._read_string(address) if (address := self._take("Q")) else None
        elif letter == b"p":
            size, value = b"", ctypes.c_void_p(self._take("Q"))
        elif letter == b"c":
            size, value = b"", self._take("q" if size == b"l" else "i") % 256
        elif size in (b"", b"h", b"hh"):
            value = self._take("i")
        else:
            size, value = b"ll", ctypes.c_longlong(self._take("q"))
        return _format_in_c(b"%" + layout + size + letter, *arguments, value)

    def _take(self, code: str) -> Any:
        """Return the next argument, whose type is given as a `struct` format character."""
        size = struct.calcsize(code)
        self._address += -self._address % size + size
        self.argument_count += 1
        return struct.unpack(code, self._read_bytes(self._address - size, size))[0]


def _format_in_c(template: bytes, *arguments: object) -> bytes:
    output = ctypes.create_string_buffer(128)
    length = _snprintf(output, len(output), template, *arguments)
    if length >= len(output):
        output = ctypes.create_string_buffer(length + 1)
        _snprintf(output, len(output), template, *arguments)
    return output.raw[: max(length, 0)]
