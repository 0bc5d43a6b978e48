"""The cuLink functions. They join PTX modules into one, and return its text in place of a cubin."""

from __future__ import annotations

import ctypes
import re
from collections import Counter
from dataclasses import dataclass, field

from rawcuda import raw
from rawcuda.cpu.calls.images import select_ptx, target_of
from rawcuda.cpu.calls.modules import cuModuleUnload, load, logging_to, read_jit_options
from rawcuda.cpu.calls.table import Out, call, put, put_if_asked
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System
from rawcuda.errors import ImageError
from rawcuda.ptx import Description
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import INTEGER, Source, parse_integer
from rawcuda.ptx.variables import IDENTIFIER

_HEADER_DIRECTIVE = re.compile(r"\.(?:version|address_size)\s+[\d.]+|\.target\s+\w+(?:\s*,\s*\w+)*")
# These two match strings too, so that a path which looks like a directive or a symbol is left alone.
_FILE_NUMBER = re.compile(rf'"[^"\n]*"|(?P<keyword>(?:\.file|\.loc|\binlined_at)\s+)(?P<number>{INTEGER})')
_SYMBOL = re.compile(rf'"[^"\n]*"|(?<![\w$.%]){IDENTIFIER}')


@dataclass
class Linker:
    """What a CUlinkState handle refers to."""

    options: dict[int, int]
    inputs: list[tuple[Source, Description]] = field(default_factory=list)
    output: bytes = b""


@call()
def cuLinkCreate(system: System, count: int, options: Out, values: Out, handle: Out) -> None:
    system.context()
    put(handle, system.register(Linker(read_jit_options(count, options, values))))


@call()
def cuLinkAddData(system: System, handle: int, kind: int, data: int, nbytes: int, *_rest: Out) -> None:
    linker = system.find(handle, Linker)
    with logging_to(linker.options):
        require(
            kind in (raw.CU_JIT_INPUT_PTX, raw.CU_JIT_INPUT_FATBINARY),
            "the CPU driver links only PTX; compile with `nvcc -ptx -rdc=true`",
            raw.CUDA_ERROR_NO_BINARY_FOR_GPU,
        )
        source = select_ptx(ctypes.string_at(data, nbytes))
        try:
            linker.inputs.append((source, describe(source)))
        except ImageError as error:
            raise StatusError(raw.CUDA_ERROR_INVALID_PTX, str(error)) from None


@call()
def cuLinkComplete(system: System, handle: int, image: Out, nbytes: Out) -> None:
    linker = system.find(handle, Linker)
    require(linker.inputs, "there is nothing to link; call cuLinkAddData first")
    with logging_to(linker.options):
        linker.output = _join_modules(linker.inputs).encode()
        # Loading the result once reports any unresolved symbol now, as a real linker would.
        cuModuleUnload(system, load(system, system.context(), linker.output))
    put(image, ctypes.cast(ctypes.c_char_p(linker.output), ctypes.c_void_p).value)
    put_if_asked(nbytes, len(linker.output))


@call()
def cuLinkDestroy(system: System, handle: int) -> None:
    system.find(handle, Linker)
    del system.objects[handle]


def _join_modules(inputs: list[tuple[Source, Description]]) -> str:
    """Concatenate modules under one header, with their private symbols and file numbers made distinct.

    Raises StatusError if two modules define the same visible symbol.
    """
    _, most_demanding = max(inputs, key=lambda module: target_of(module[0]))
    version = max(description.version for _, description in inputs)
    parts = [".version {}.{}".format(*version), f".target {most_demanding.target[0]}", ".address_size 64"]
    linkages = [_linkages(description) for _, description in inputs]
    module_counts = Counter(name for module in linkages for name in module)
    definitions = Counter(name for module in linkages for name in module if module[name] == "visible")
    if duplicates := [name for name, count in definitions.items() if count > 1]:
        raise StatusError(raw.CUDA_ERROR_INVALID_PTX, f"Multiple definition of '{duplicates[0]}'")
    first_file = 0
    for number, ((source, description), module) in enumerate(zip(inputs, linkages, strict=True)):
        clashes = [name for name, linkage in module.items() if linkage is None and module_counts[name] > 1]
        code = _rename(
            _HEADER_DIRECTIVE.sub("", source.code), {name: f"{name}$in{number}" for name in clashes}
        )
        parts.append(_shift_file_numbers(code, first_file))
        first_file += max(description.files, default=0) + 1
    return "\n".join(parts)


def _rename(code: str, new_names: dict[str, str]) -> str:
    return _SYMBOL.sub(lambda found: new_names.get(found[0], found[0]), code) if new_names else code


def _shift_file_numbers(code: str, shift: int) -> str:
    def shifted(found: re.Match[str]) -> str:
        return f"{found['keyword']}{parse_integer(found['number']) + shift}" if found["keyword"] else found[0]

    return _FILE_NUMBER.sub(shifted, code)


def _linkages(description: Description) -> dict[str, str | None]:
    """Return the linkage of each of a module's variables and functions, by symbol."""
    tables = description.globals, description.functions, description.kernels
    return {symbol: declared.linkage for table in tables for symbol, declared in table.by_symbol.items()}
