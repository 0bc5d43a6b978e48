"""Reads an image, tells PTX from cubins and fatbins, and lists a cubin's symbols."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rawcuda.errors import ArgumentError, ImageError
from rawcuda.ptx import Description
from rawcuda.ptx.source import BINARY_MAGIC, ELF_MAGIC, MAX_IMAGE_BYTES, Source, check_size
from rawcuda.text import describe

CUDA_MACHINE = 190
_SYMBOL_TABLE = 2
_OBJECT, _FUNCTION, _IS_KERNEL = 1, 2, 0x10
_FATBIN_CUBIN = 2
# A cubin describes each kernel in a section of tagged records. These are a record's format and its tag.
_INFO_PREFIX, _HAS_PAYLOAD, _REQUIRED_BLOCK = ".nv.info.", 4, 0x10


class Binary(NamedTuple):
    """A cubin or fatbin. Its symbols are None if it holds no cubin that is stored uncompressed."""

    name: str
    data: bytes
    kernels: list[str] | None
    variables: dict[str, int] | None  # This maps each variable to its size.
    origins: Sequence[Description] = ()  # These describe the PTX that it was linked from.
    required_blocks: Mapping[
        str, tuple[int, ...]
    ] = {}  # This has the `.reqntid` of each kernel that has one.


def read_source(source: object, name_for_bytes: str = "the image") -> tuple[str, bytes]:
    """Return the name and the content of an image that a user gave as a path or as bytes."""
    if isinstance(source, str) and "\n" in source:
        raise ArgumentError("a str is taken as a path; to load PTX text, pass text.encode()")
    if isinstance(source, str | os.PathLike):
        from pathlib import Path

        path = Path(source)
        if path.exists() and not (path.is_file() or path.is_dir() or path.is_fifo()):
            raise ImageError(f"{path} is a device or a socket, not a module")
        check_size(path.name, path.stat().st_size)
        with path.open("rb") as file:  # A pipe has no size to ask for, so the read has a limit.
            data = file.read(MAX_IMAGE_BYTES + 1 if path.is_fifo() else -1)
        check_size(path.name, len(data))
        return path.name, data
    if isinstance(source, bytes | bytearray | memoryview):
        check_size(name_for_bytes, memoryview(source).nbytes)
        return name_for_bytes, bytes(source)
    raise ArgumentError(f"a module is loaded from a path or from bytes, got {describe(source)}")


def identify(name: str, data: bytes) -> Source | Binary:
    """Return an image as PTX or as a binary. Raises ImageError for a binary that is damaged."""
    if not data.startswith(BINARY_MAGIC):
        return Source(data, name)

    # The driver is given no length, and would read past the end of a file that was cut short.
    try:
        cubins = [data] if data.startswith(ELF_MAGIC) else list(_plain_cubins(data))
        symbols = dict(symbol for cubin in cubins for symbol in _symbols(cubin, name))
        required_blocks = dict(pair for cubin in cubins for pair in _required_blocks(cubin))
    except (struct.error, IndexError, OverflowError):
        raise ImageError(
            f"{name} is cut short or damaged: it refers to more than its {len(data):,} bytes"
        ) from None
    if not cubins:
        return Binary(name, data, None, None)
    variables = {symbol: size for symbol, size in symbols.items() if size is not None}
    kernels = [symbol for symbol in symbols if symbol not in variables]
    return Binary(name, data, kernels, variables, required_blocks=required_blocks)


def _plain_cubins(fatbin: bytes) -> Iterator[bytes]:
    """Yield the cubins that a fatbin holds uncompressed."""
    position, size = struct.unpack_from("<6xHQ", fatbin)
    end = position + size
    while position < end:
        kind, header_size, size = struct.unpack_from("<H2xIQ", fatbin, position)
        content = _part(fatbin, position + header_size, size)
        if kind == _FATBIN_CUBIN and content.startswith(ELF_MAGIC):
            yield content
        position += max(header_size + size, 1)


def _symbols(cubin: bytes, name: str) -> Iterator[tuple[str, int | None]]:
    """Yield the name and size of each variable, and the name of each kernel with None."""
    machine, segments_at, segment_size, segment_count = struct.unpack_from("<18xH12xQ14xHH", cubin)
    if machine != CUDA_MACHINE:
        raise ImageError(f"{name} is host code, not a cubin; `cuobjdump -xelf all` extracts the cubins in it")
    _part(cubin, segments_at, segment_size * segment_count)
    sections = _sections(cubin)
    for _, kind, start, size, link in sections:
        if kind == _SYMBOL_TABLE:
            names = _part(cubin, *sections[link][2:4])
            for at, info, other, section, nbytes in struct.iter_unpack("<IBBH8xQ", _part(cubin, start, size)):
                is_kernel = info & 15 == _FUNCTION and bool(other & _IS_KERNEL)
                if section and (is_kernel or info & 15 == _OBJECT):
                    yield _name_at(names, at), None if is_kernel else nbytes


def _required_blocks(cubin: bytes) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each kernel that requires a block size, with that size. The driver has no attribute for it."""
    sections, [names_section] = _sections(cubin), struct.unpack_from("<62xH", cubin)
    names = _part(cubin, *sections[names_section][2:4]) if names_section < len(sections) else b""
    for name_at, _, start, size, _ in sections:
        if (name := _name_at(names, name_at)).startswith(_INFO_PREFIX):
            records, at = _part(cubin, start, size), 0
            while at + 4 <= size:
                form, tag, length = struct.unpack_from("<BBH", records, at)
                length *= form == _HAS_PAYLOAD
                if tag == _REQUIRED_BLOCK and length in (4, 8, 12):
                    yield (
                        name.removeprefix(_INFO_PREFIX),
                        struct.unpack_from(f"<{length // 4}I", records, at + 4),
                    )
                at += 4 + length


def _sections(cubin: bytes) -> list[tuple[int, int, int, int, int]]:
    """Return the name's offset, the type, the start, the size and the link of each ELF section."""
    start, entry_size, count = struct.unpack_from("<40xQ10xHH", cubin)
    return list(struct.iter_unpack("<II16xQQI20x", _part(cubin, start, entry_size * count)))


def _name_at(names: bytes, offset: int) -> str:
    return names[offset : names.find(0, offset)].decode(errors="replace")


def _part(data: bytes, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise IndexError
    return data[start : start + size]
