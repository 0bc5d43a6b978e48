"""Linking. It takes only PTX, and what it gives for a cubin is one PTX module."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass, field

from rawcuda import raw
from rawcuda.cpu.calls.modules import checked_source, cuModuleUnload, load, logging_to, settings_of
from rawcuda.cpu.calls.table import Out, call, put, put_if_asked
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System
from rawcuda.errors import ImageError
from rawcuda.ptx import Description
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import Source

_HEADER = re.compile(r"\.(?:version|target|address_size)\b[^\n]*")


@dataclass
class Linker:
    settings: dict[int, int]
    inputs: list[tuple[Source, Description]] = field(default_factory=list)
    output: bytes = b""


@call()
def cuLinkCreate(system: System, count: int, options: Out, values: Out, handle: Out) -> None:
    system.context()
    put(handle, system.register(Linker(settings_of(count, options, values))))


@call()
def cuLinkAddData(system: System, handle: int, kind: int, data: int, nbytes: int, *_rest: Out) -> None:
    linker = system.find(handle, Linker)
    require(kind == raw.CU_JIT_INPUT_PTX, "the CPU driver links only PTX", raw.CUDA_ERROR_NO_BINARY_FOR_GPU)
    with logging_to(linker.settings):
        source = checked_source(ctypes.string_at(data, nbytes))
        try:
            linker.inputs.append((source, describe(source)))
        except ImageError as error:
            raise StatusError(raw.CUDA_ERROR_INVALID_PTX, str(error)) from None


@call()
def cuLinkComplete(system: System, handle: int, image: Out, nbytes: Out) -> None:
    linker = system.find(handle, Linker)
    require(linker.inputs, "there is nothing to link")
    with logging_to(linker.settings):
        linker.output = _joined(linker.inputs).encode()
        cuModuleUnload(system, load(system, system.context(), linker.output))  # finds what is unresolved
    put(image, ctypes.cast(ctypes.c_char_p(linker.output), ctypes.c_void_p).value)
    put_if_asked(nbytes, len(linker.output))


@call()
def cuLinkDestroy(system: System, handle: int) -> None:
    system.find(handle, Linker)
    del system.objects[handle]


def _joined(inputs: list[tuple[Source, Description]]) -> str:
    """A private name that another input has too is changed.

    File numbers are dropped, since they would clash.
    """
    header = ".version {}.{}\n".format(*max(description.version for _, description in inputs))
    header += f".target {max(description.target[0] for _, description in inputs)}\n.address_size 64\n"
    names = [_names(description) for _, description in inputs]
    parts, defined = [], set[str]()
    for number, (source, _) in enumerate(inputs):
        code = re.sub(r"\.(?:file|loc)\b[^\n]*", "", _HEADER.sub("", source.code))
        for name, linkage in names[number].items():
            if linkage == "visible" and name in defined:
                raise StatusError(raw.CUDA_ERROR_INVALID_PTX, f"Multiple definition of '{name}'")
            if linkage is None and sum(name in others for others in names) > 1:
                code = re.sub(rf"(?<![\w$.%]){re.escape(name)}(?![\w$])", f"{name}$in{number}", code)
        defined.update(name for name, linkage in names[number].items() if linkage == "visible")
        parts.append(code)
    return header + "\n".join(parts)


def _names(description: Description) -> dict[str, str | None]:
    """Each with its linkage."""
    names = {name: variable.linkage for name, variable in description.globals.by_symbol.items()}
    for name, function in {**description.functions.by_symbol, **description.kernels.by_symbol}.items():
        names[name] = function.linkage
    return names
