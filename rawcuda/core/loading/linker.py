"""Links several images and libraries into one cubin."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Sequence

from rawcuda import raw
from rawcuda.core.device import Device, api_of
from rawcuda.core.loading import lto
from rawcuda.core.loading.cubin import CUDA_MACHINE
from rawcuda.core.loading.image import LTO_IR_MAGIC, Binary, identify, read_source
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
    return _link(device, inputs, options)


def link_alone(device: Device, cubin: Binary, options: JitOptions) -> Binary:
    """Link one relocatable cubin. Loaded as it is, it would be refused or would have no globals."""
    _, data, _ = _link(device, [(raw.CU_JIT_INPUT_CUBIN, cubin)], options)
    return Binary(cubin.name, data, cubin.ptx)


def _link(
    device: Device, inputs: list[tuple[int, Source | Binary]], options: JitOptions
) -> tuple[Source | Binary, bytes, str]:
    cu, run, name = api_of(device), JitRun(options), " + ".join(image.name for _, image in inputs)
    if lto.applies_to(images := [image for _, image in inputs]):
        ptx = Source(lto.link_to_ptx(device, images, options), name)
        if not cu.capabilities.host_address:  # A driver that has only host memory cannot run a cubin.
            cubin, log = lto.link_to_cubin(device, images, ptx, options)
            return Binary(name, cubin, _ptx_of([ptx, *images])), cubin, log
        inputs = [(raw.CU_JIT_INPUT_PTX, ptx), *(pair for pair in inputs if not lto.has_lto_ir(pair[1]))]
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
    return Binary(name, data, _ptx_of([image for _, image in inputs])), data, run.log


def _ptx_of(images: list[Source | Binary]) -> list[bytes]:
    """Return the PTX among the inputs. It declares the types that the linked cubin does not."""
    texts = (image.ptx if isinstance(image, Binary) else [image.for_driver()] for image in images)
    return [*itertools.chain.from_iterable(texts)]


def _input(name: str, data: bytes) -> tuple[int, Source | Binary]:
    """Return the `CU_JIT_INPUT_*` that some data is, and the data as an image."""
    if data.startswith(LTO_IR_MAGIC):
        return raw.CU_JIT_INPUT_NVVM, Binary(name, data)
    if data.startswith(_ARCHIVE_MAGIC):
        return raw.CU_JIT_INPUT_LIBRARY, Binary(name, data)
    if data.startswith(ELF_MAGIC) and data[18:20] != CUDA_MACHINE.to_bytes(2, "little"):
        return raw.CU_JIT_INPUT_OBJECT, Binary(name, data)
    image = identify(name, data)
    if isinstance(image, Source):
        return raw.CU_JIT_INPUT_PTX, image
    return raw.CU_JIT_INPUT_CUBIN if data.startswith(ELF_MAGIC) else raw.CU_JIT_INPUT_FATBINARY, image
