"""Reads the kernels and variables that a cubin defines. A cubin is an ELF file."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rawcuda.errors import ImageError
from rawcuda.ptx.fatbin import cut_short
from rawcuda.ptx.source import ELF_MAGIC

CUDA_MACHINE = 190
_RELOCATABLE_FILE_TYPE = b"\x01\x00"
_SYMBOL_TABLE = 2
_FUNCTION, _IS_KERNEL = 2, 0x10
_VARIABLE_TYPES = 1, 13  # A relocatable cubin gives its variables the second of these symbol types.
# A cubin describes each kernel in a section of tagged records. These are a record's format and its tag.
_INFO_PREFIX, _HAS_PAYLOAD, _REQUIRED_BLOCK = ".nv.info.", 4, 0x10
_PARAMETER_TAGS, _PARAMETER_BYTES = (0x17, 0x45), 0x19  # Each parameter has a record, and so has their size.


class Symbols(NamedTuple):
    """What an image defines, by mangled name."""

    kernels: list[str]
    variables: dict[str, int]  # This maps each variable to its size.
    required_blocks: dict[str, tuple[int, ...]]  # This has the `.reqntid` of each kernel that has one.
    parameter_counts: dict[str, int]


def is_relocatable(image: bytes) -> bool:
    """Return whether an image is a cubin that was compiled with `-rdc=true`, and not yet linked."""
    return image.startswith(ELF_MAGIC) and image[16:18] == _RELOCATABLE_FILE_TYPE


def read_symbols(cubins: Iterable[bytes], name: str) -> Symbols:
    """Return what some cubins define. Raises ImageError if one is damaged, or is host code."""
    sizes: dict[str, int | None] = {}
    required_blocks: dict[str, tuple[int, ...]] = {}
    parameter_counts: dict[str, int] = {}
    for cubin in cubins:
        if not cubin.startswith(ELF_MAGIC):
            continue
        try:
            sizes.update(_symbols(cubin, name))
            for symbol, records in _kernel_records(cubin):
                payloads = dict(records)
                if len(block := payloads.get(_REQUIRED_BLOCK, b"")) in (4, 8, 12):
                    required_blocks[symbol] = struct.unpack(f"<{len(block) // 4}I", block)
                count = sum(tag in _PARAMETER_TAGS for tag, _ in records)
                # Parameters with no record that we know must be in a newer form, so their count is unknown.
                if count or _PARAMETER_BYTES not in payloads:
                    parameter_counts[symbol] = count
        except (struct.error, IndexError, OverflowError):
            raise cut_short(name, cubin) from None
    variables = {symbol: size for symbol, size in sizes.items() if size is not None}
    kernels = [symbol for symbol in sizes if symbol not in variables]
    return Symbols(kernels, variables, required_blocks, parameter_counts)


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
                if section and (is_kernel or info & 15 in _VARIABLE_TYPES):
                    yield _name_at(names, at), None if is_kernel else nbytes


def _kernel_records(cubin: bytes) -> Iterator[tuple[str, list[tuple[int, bytes]]]]:
    """Yield each function's symbol, with the tag and the payload of each record that describes it."""
    sections, [names_section] = _sections(cubin), struct.unpack_from("<62xH", cubin)
    names = _part(cubin, *sections[names_section][2:4]) if names_section < len(sections) else b""
    for name_at, _, start, size, _ in sections:
        if (name := _name_at(names, name_at)).startswith(_INFO_PREFIX):
            data, at, records = _part(cubin, start, size), 0, []
            while at + 4 <= size:
                form, tag, length = struct.unpack_from("<BBH", data, at)
                length *= form == _HAS_PAYLOAD
                records.append((tag, data[at + 4 : at + 4 + length]))
                at += 4 + length
            yield name.removeprefix(_INFO_PREFIX), records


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
