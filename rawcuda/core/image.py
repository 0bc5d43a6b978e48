"""Reads what is to be loaded, and tells PTX from cubins and fatbins."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rawcuda.core.values import kind_of
from rawcuda.errors import ArgumentError, ImageError
from rawcuda.ptx import Description
from rawcuda.ptx.source import BINARY_MAGIC, ELF_MAGIC, MAX_IMAGE_BYTES, Source, check_size

CUDA_MACHINE = 190
_SYMBOL_TABLE = 2
_OBJECT, _FUNCTION, _IS_KERNEL = 1, 2, 0x10
_FATBIN_CUBIN = 2


class Binary(NamedTuple):
    """A cubin or fatbin. Its symbols are None if it holds no cubin that is stored uncompressed."""

    name: str
    data: bytes
    kernels: list[str] | None
    variables: dict[str, int] | None  # and their sizes
    origins: Sequence[Description] = ()  # the PTX that it was linked from


def read_source(source: object, name_for_bytes: str = "the image") -> tuple[str, bytes]:
    if isinstance(source, str) and "\n" in source:
        raise ArgumentError("a str is taken as a path; to load PTX text, pass text.encode()")
    if isinstance(source, str | os.PathLike):
        from pathlib import Path

        path = Path(source)
        if path.exists() and not (path.is_file() or path.is_dir() or path.is_fifo()):
            raise ImageError(f"{path} is a device or a socket, not a module")
        check_size(path.name, path.stat().st_size)
        with path.open("rb") as file:  # a pipe has no size to ask for
            data = file.read(MAX_IMAGE_BYTES + 1 if path.is_fifo() else -1)
        check_size(path.name, len(data))
        return path.name, data
    if isinstance(source, bytes | bytearray | memoryview):
        check_size(name_for_bytes, memoryview(source).nbytes)
        return name_for_bytes, bytes(source)
    raise ArgumentError(f"a module is loaded from a path or from bytes, got {kind_of(source)}")


def identify(name: str, data: bytes) -> Source | Binary:
    if not data.startswith(BINARY_MAGIC):
        return Source(data, name)

    # The driver is given no length, and would read past the end of a file that was cut short.
    try:
        cubins = [data] if data.startswith(ELF_MAGIC) else list(_plain_cubins(data))
        symbols = dict(symbol for cubin in cubins for symbol in _symbols(cubin, name))
    except (struct.error, IndexError, OverflowError):
        raise ImageError(
            f"{name} is cut short or damaged: it refers to more than its {len(data):,} bytes"
        ) from None
    if not cubins:
        return Binary(name, data, None, None)
    variables = {symbol: size for symbol, size in symbols.items() if size is not None}
    return Binary(name, data, [symbol for symbol in symbols if symbol not in variables], variables)


def _plain_cubins(fatbin: bytes) -> Iterator[bytes]:
    position, size = struct.unpack_from("<6xHQ", fatbin)
    end = position + size
    while position < end:
        kind, header_size, size = struct.unpack_from("<H2xIQ", fatbin, position)
        content = _part(fatbin, position + header_size, size)
        if kind == _FATBIN_CUBIN and content.startswith(ELF_MAGIC):
            yield content
        position += max(header_size + size, 1)


def _symbols(cubin: bytes, name: str) -> Iterator[tuple[str, int | None]]:
    """Each variable's name and size, and each kernel's name and None."""
    machine, segments_at, sections_at, segment_size, segment_count, section_size, section_count = (
        struct.unpack_from("<18xH12xQQ6xHHHH", cubin)
    )
    if machine != CUDA_MACHINE:
        raise ImageError(f"{name} is host code, not a cubin; `cuobjdump -xelf all` extracts the cubins in it")
    _part(cubin, segments_at, segment_size * segment_count)
    table = _part(cubin, sections_at, section_size * section_count)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", table))
    for kind, start, size, link in sections:
        if kind == _SYMBOL_TABLE:
            names = _part(cubin, *sections[link][1:3])
            for at, info, other, section, nbytes in struct.iter_unpack("<IBBH8xQ", _part(cubin, start, size)):
                is_kernel = info & 15 == _FUNCTION and bool(other & _IS_KERNEL)
                if section and (is_kernel or info & 15 == _OBJECT):
                    yield (
                        names[at : names.find(0, at)].decode(errors="replace"),
                        None if is_kernel else nbytes,
                    )


def _part(data: bytes, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise IndexError
    return data[start : start + size]
