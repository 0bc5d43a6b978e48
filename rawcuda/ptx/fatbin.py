"""Reads a fatbin: the container in which nvcc puts cubins and PTX for several architectures."""

from __future__ import annotations

import struct
from typing import NamedTuple

from rawcuda.errors import ImageError

FATBIN_MAGIC = b"\x50\xed\x55\xba"
# The header has the magic number, a version, its own size, and the size of the entries that follow it.
FATBIN_HEADER = struct.Struct("<6xHQ")
PTX_KIND, CUBIN_KIND, LTO_IR_KIND = 1, 2, 8

# An entry begins with its kind, the sizes of its header, its content and the compressed part of that content,
# its architecture, its flags, and its size once it is decompressed.
_ENTRY_HEADER = struct.Struct("<H2xIQI8xI8xQ8xQ")
_COMPRESSION_FLAGS, _LZ4, _ZSTANDARD = 0xF000, 0x2000, 0x8000
_MAX_DECOMPRESSED_BYTES = 1 << 30


class FatbinEntry(NamedTuple):
    """One image in a fatbin, as it is stored there."""

    kind: int
    architecture: int  # This is the number in a name such as sm_90.
    compression: int  # This is 0 if the image is not compressed.
    stored: memoryview
    nbytes: int  # This is the size of the image once it is decompressed.

    def content(self) -> bytes | None:
        """Return the image, or None if it is compressed and cannot be decompressed."""
        if not self.compression:
            return bytes(self.stored)
        if self.compression not in (_LZ4, _ZSTANDARD) or self.nbytes > _MAX_DECOMPRESSED_BYTES:
            return None
        import cramjam

        try:
            if self.compression == _LZ4:
                return bytes(cramjam.lz4.decompress_block(self.stored, output_len=self.nbytes))
            cramjam.zstd.decompress_into(self.stored, image := bytearray(self.nbytes))
            return bytes(image)
        except cramjam.DecompressionError:
            return None


def read_fatbin(data: bytes, name: str, start: int = 0) -> list[FatbinEntry]:
    """Return the entries of the fatbin at `start`. Raises ImageError if one of them lies outside `data`."""
    entries = []
    try:
        header_size, size = FATBIN_HEADER.unpack_from(data, start)
        position, end = start + header_size, start + header_size + size
        while position < end:
            kind, header_size, size, packed_size, architecture, flags, nbytes = _ENTRY_HEADER.unpack_from(
                data, position
            )
            position += max(header_size, _ENTRY_HEADER.size)
            if position + size > len(data):
                raise cut_short(name, data)
            compression = flags & _COMPRESSION_FLAGS
            stored = memoryview(data)[position : position + size][: packed_size if compression else size]
            entries.append(
                FatbinEntry(kind, architecture, compression, stored, nbytes if compression else size)
            )
            position += size
    except struct.error:
        raise cut_short(name, data) from None
    return entries


def cut_short(name: str, data: bytes) -> ImageError:
    """Return the error for a cubin or fatbin that refers to a place beyond its end."""
    return ImageError(f"{name} is cut short or damaged: it refers to more than its {len(data):,} bytes")
