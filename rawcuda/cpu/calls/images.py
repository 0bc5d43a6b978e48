"""Finds the PTX in an image that is loaded or linked. It refuses the same images as a GPU's driver."""

from __future__ import annotations

import ctypes
import re

from rawcuda import raw
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import COMPUTE_CAPABILITY
from rawcuda.errors import ImageError
from rawcuda.ptx.fatbin import FATBIN_HEADER, FATBIN_MAGIC, PTX_KIND, read_fatbin
from rawcuda.ptx.source import ELF_MAGIC, Source, check_size

ARCHITECTURE = COMPUTE_CAPABILITY[0] * 10 + COMPUTE_CAPABILITY[1]

# New toolkits raise `.version` even for old instructions, so a newer version is no reason to refuse a module.
# No toolkit writes this version. It is refused so that a program can test how it handles that error.
_UNSUPPORTED_MAJOR_VERSION = 99
_OPENING = re.compile(rb"(?>(?:\s++|//[^\n]*+|/\*.*?\*/)*)\.version\s+(\d{1,4})\.\d", re.DOTALL)


def read_image(address: int) -> bytes:
    """Copy an image that was passed without a size. A fatbin states its size, and PTX ends at a zero byte."""
    text = ctypes.string_at(address)
    if not text.startswith(FATBIN_MAGIC):
        return text
    nbytes = sum(FATBIN_HEADER.unpack(ctypes.string_at(address, FATBIN_HEADER.size)))
    try:
        check_size("the fatbin", nbytes)
    except ImageError as error:
        raise StatusError(raw.CUDA_ERROR_INVALID_IMAGE, str(error)) from None
    return ctypes.string_at(address, nbytes)


def select_ptx(image: bytes) -> Source:
    """Return the PTX module to run: the image itself, or the best one in a fatbin.

    Raises StatusError if the image has no PTX that this device can run.
    """
    require(
        not image.startswith(ELF_MAGIC),
        "the CPU driver runs only PTX, and this is a cubin; compile with `nvcc -ptx`",
        raw.CUDA_ERROR_NO_BINARY_FOR_GPU,
    )
    try:
        source = _select_from_fatbin(image) if image.startswith(FATBIN_MAGIC) else _read_ptx(image)
    except ImageError as error:
        raise StatusError(raw.CUDA_ERROR_INVALID_IMAGE, str(error)) from None
    require(_fits_device(source), f"the device is sm_{ARCHITECTURE}", raw.CUDA_ERROR_INVALID_PTX)
    return source


def target_of(source: Source) -> tuple[int, bool]:
    """Return the number in a module's `.target`, and whether an `a` after it rules out later devices."""
    found = re.search(r"\.target\s+\w+?_(\d{1,4})(a?)", source.code)
    return (int(found[1]), bool(found[2])) if found else (0, False)


def _select_from_fatbin(fatbin: bytes) -> Source:
    texts = [entry.content() for entry in read_fatbin(fatbin, "the fatbin") if entry.kind == PTX_KIND]
    sources = [_read_ptx(text.rstrip(b"\0")) for text in texts if text is not None]
    if usable := [source for source in sources if _fits_device(source)]:
        return max(usable, key=target_of)
    if None in texts:
        reason = "the fatbin's PTX is compressed in a way that rawcuda cannot read; use `nvcc -no-compress`"
    else:
        reason = (
            f"the CPU driver runs only PTX, and the fatbin has none for sm_{ARCHITECTURE} or lower; "
            f"use `nvcc -arch=compute_{ARCHITECTURE}`"
        )
    raise StatusError(raw.CUDA_ERROR_NO_BINARY_FOR_GPU, reason)


def _read_ptx(text: bytes) -> Source:
    """Read PTX as strictly as a GPU's driver does. `Source` alone would repair some mistakes."""
    opening = _OPENING.match(text)
    if opening is None:
        raise StatusError(raw.CUDA_ERROR_INVALID_IMAGE, "PTX must begin with .version")
    require(text.isascii(), "PTX must be ASCII", raw.CUDA_ERROR_INVALID_PTX)
    require(
        int(opening[1]) < _UNSUPPORTED_MAJOR_VERSION,
        f"the CPU driver loads PTX versions below {_UNSUPPORTED_MAJOR_VERSION}.0",
        raw.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    )
    return Source(text, "ptx input")


def _fits_device(source: Source) -> bool:
    target, is_exact = target_of(source)
    return target == ARCHITECTURE if is_exact else target <= ARCHITECTURE
