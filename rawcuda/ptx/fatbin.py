"""Reads a fatbin: the container in which nvcc puts cubins and PTX for several architectures."""

from __future__ import annotations

import struct
from typing import NamedTuple

from rawcuda.errors import ImageError

FATBIN_MAGIC = b"\x50\xed\x55\xba"
# The header has the magic number, a version, its own size, and the size of the entries that follow it.
FATBIN_HEADER = struct.Struct("<6xHQ")

# An entry begins with its kind, the sizes of its header and its content, and its flags.
_ENTRY_HEADER = struct.Struct("<H2xIQ24xQ")
_PTX_KIND = 1
_COMPRESSION_FLAGS = 0xF000


class FatbinEntry(NamedTuple):
    """One image in a fatbin."""

    is_ptx: bool
    is_compressed: bool
    content: bytes


def read_fatbin(data: bytes, name: str) -> list[FatbinEntry]:
    """Return the entries of a fatbin. Raises ImageError if one of them lies outside `data`."""
    entries = []
    try:
        position, size = FATBIN_HEADER.unpack_from(data)
        end = position + size
        while position < end:
            kind, header_size, size, flags = _ENTRY_HEADER.unpack_from(data, position)
            start = position + max(header_size, _ENTRY_HEADER.size)
            (content,) = struct.unpack_from(f"{size}s", data, start)
            entries.append(FatbinEntry(kind == _PTX_KIND, bool(flags & _COMPRESSION_FLAGS), content))
            position = start + size
    except struct.error:
        raise ImageError(
            f"{name} is cut short or damaged: it refers to more than its {len(data):,} bytes"
        ) from None
    return entries
