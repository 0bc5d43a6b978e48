"""Links several images and libraries into one cubin."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence

from rawcuda import raw
from rawcuda.core.device import Device, api_of
from rawcuda.core.loading.cubin import CUDA_MACHINE
from rawcuda.core.loading.image import Binary, identify, read_source
from rawcuda.core.loading.jit import JitOptions, JitRun
from rawcuda.errors import ArgumentError, CudaError
from rawcuda.ptx.source import ELF_MAGIC, Source

_ARCHIVE_MAGIC = b"!<arch>\n"


def link(
    device: Device, sources: Sequence[object], options: JitOptions
) -> tuple[Source | Binary, bytes, str]:
    """Link some sources, and return the image, its bytes and the log. The context must be current."""
    if not sources:
        raise ArgumentError("link takes one or more PTX, cubin, fatbin, object or library files")
    inputs = [_input(*read_source(source, f"image {number}")) for number, source in enumerate(sources, 1)]
    cu, run = api_of(device), JitRun(options)
    name = " + ".join(image.name for _, image in inputs)
    cu.cuLinkCreate(*run.arguments, linker := raw.CUlinkState())
    try:
        for kind, image in inputs:
            data = image.data if isinstance(image, Binary) else image.for_driver() + b"\0"
            try:
                cu.cuLinkAddData(linker, kind, data, len(data), os.fsencode(image.name), 0, None, None)
            except CudaError as error:
                raise run.refusal(error, f"link {image.name}", device, image) from None
        try:
            cu.cuLinkComplete(linker, start := ctypes.c_void_p(), size := ctypes.c_size_t())
        except CudaError as error:
            raise run.refusal(error, f"link {name}", device, Binary(name, b"")) from None
        data = ctypes.string_at(start, size.value)
    finally:
        cu.unchecked.cuLinkDestroy(linker)
    if not data.startswith(ELF_MAGIC):  # The CPU driver's linker gives PTX.
        return Source(data, name), data, run.log
    return Binary(name, data, [text for _, image in inputs for text in _ptx_of(image)]), data, run.log


def _ptx_of(image: Source | Binary) -> list[bytes]:
    return image.ptx if isinstance(image, Binary) else [image.for_driver()]


def _input(name: str, data: bytes) -> tuple[int, Source | Binary]:
    """Return the `CU_JIT_INPUT_*` that some data is, and the data as an image."""
    if data.startswith(_ARCHIVE_MAGIC):
        return raw.CU_JIT_INPUT_LIBRARY, Binary(name, data)
    if data.startswith(ELF_MAGIC) and data[18:20] != CUDA_MACHINE.to_bytes(2, "little"):
        return raw.CU_JIT_INPUT_OBJECT, Binary(name, data)
    image = identify(name, data)
    if isinstance(image, Source):
        return raw.CU_JIT_INPUT_PTX, image
    return raw.CU_JIT_INPUT_CUBIN if data.startswith(ELF_MAGIC) else raw.CU_JIT_INPUT_FATBINARY, image
