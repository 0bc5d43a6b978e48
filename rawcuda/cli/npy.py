"""Copies .npy files to and from the device in pieces, so that a file may be larger than host memory."""

from __future__ import annotations

import math
import os
import stat
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from rawcuda.cli.options import printable
from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import region_of
from rawcuda.core.types.dtypes import NARROW_FLOATS, Array, canonical, dtype_name, is_native, is_same_type
from rawcuda.core.types.layout import Order
from rawcuda.errors import ArgumentError

PIECE_BYTES = 256 << 20
QUIET_SECONDS = 0.5  # A transfer shows its progress only after this long.

_MAX_HEADER_BYTES = 1 << 16
_DATA_ALIGNMENT = 64


def open_array(path: Path) -> tuple[Array, Order]:
    """Map a file's array without reading it. Return it with the order in which it is stored.

    A prefix such as `bfloat16:` names the narrow float that the file holds, which `np.save` does not record.
    """
    prefix, has_prefix, rest = str(path).partition(":")
    is_narrow = bool(has_prefix) and prefix in NARROW_FLOATS
    array = _as_narrow_float(_map(Path(rest)), prefix, rest) if is_narrow else _map(path)
    return array, "C" if array.flags.c_contiguous else "F"


def _map(path: Path) -> Array:
    name = printable(str(path))
    if not stat.S_ISREG(path.stat().st_mode):
        raise ArgumentError(f"{name} is no regular file; save the array to a .npy file, and name that")
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of headers that it reads all the same.
            array = np.lib.format.open_memmap(path, "r", max_header_size=_MAX_HEADER_BYTES)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    except Exception as error:  # A damaged header raises whatever Python's parser or NumPy happens to.
        raise ArgumentError(
            f"{name} is no whole .npy file of plain data: {_describe_problem(path, error)}"
        ) from None
    return np.asarray(array)


def _as_narrow_float(array: Array, name: str, file_name: str) -> Array:
    """View an array of untyped or unsigned elements as a narrow float of the same size."""
    dtype = NARROW_FLOATS[name]
    bits = dtype[name]
    native = array.dtype.newbyteorder("=")
    if native not in (bits, np.dtype(f"V{dtype.itemsize}")) and not is_same_type(native, dtype):
        raise ArgumentError(
            f"{printable(file_name)} holds {dtype_name(array.dtype)}, and not the bits of {name}; "
            f"save array.astype(ml_dtypes.{name}).view(np.{bits})"
        )
    return array.view(dtype if is_native(array.dtype) else dtype.newbyteorder())


def _describe_problem(path: Path, error: Exception) -> str:
    """Say what is wrong with a file that NumPy could not map."""
    with path.open("rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
    if start.startswith(b"PK"):
        return "it is an archive, as from np.savez or torch.save; save one array with np.save"
    if start != np.lib.format.MAGIC_PREFIX:
        return "it does not begin as one does; save the array with np.save" if start else "it is empty"
    if "mmap length" in str(error):
        return "it is cut short, with less data than its header declares"
    if "descriptor: '<f1'" in str(error):
        return (
            "np.save wrote float8_e5m2 in a form that NumPy cannot read; "
            "save array.view(np.uint8), and name the file as float8_e5m2:FILE.npy"
        )
    if "Python objects" in str(error):
        return "it holds pickled Python objects; save an array of numbers"
    first_line, _, _ = str(error).partition("\n")
    return f"its header is damaged ({printable(first_line[:120])})"


def upload(target: Buffer, array: Array, title: str) -> None:
    """Copy an array into a contiguous buffer of the same shape and order. `title` labels the progress."""
    flat_target, flat_array = _flat(target), array.reshape(-1, order=region_of(target).layout.order)
    for piece in _pieces(flat_target, title):
        flat_target[piece].write(flat_array[piece])


def download(source: Buffer, file: IO[bytes], title: str) -> None:
    """Write a contiguous buffer to a file in the .npy format. `title` labels the progress."""
    file.write(_header(source))
    flat = _flat(source)
    for piece in _pieces(flat, title):
        file.write(flat[piece].download().view(np.uint8).data)


def _header(buffer: Buffer) -> bytes:
    """Return a header of format 2.0. NumPy's own writer cannot take field names beyond Latin-1.

    A narrow float is described as a record with one field, which keeps its name and which any NumPy can read.
    """
    fields = {
        "descr": np.lib.format.dtype_to_descr(canonical(buffer.dtype)),
        "fortran_order": region_of(buffer).layout.order == "F",
        "shape": buffer.shape,
    }
    magic, text = np.lib.format.magic(2, 0), ascii(fields).encode()
    text += b" " * (-(len(magic) + 4 + len(text) + 1) % _DATA_ALIGNMENT) + b"\n"
    return magic + len(text).to_bytes(4, "little") + text


def shown_size(nbytes: int) -> str:
    """Return a size as people read it, such as `96 B` or `4.7 KiB`."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"


def _flat(buffer: Buffer) -> Buffer:
    return buffer.view(buffer.dtype, math.prod(buffer.shape))


def _pieces(flat: Buffer, title: str) -> Iterator[slice]:
    """Yield slices that cover a flat buffer, and show the progress of a long transfer on a terminal."""
    step, start, has_shown = max(PIECE_BYTES // flat.dtype.itemsize, 1), time.monotonic(), False
    try:
        for first in range(0, len(flat), step):
            if sys.stderr.isatty() and time.monotonic() - start >= QUIET_SECONDS:
                progress = f"\r{title}: {first / len(flat):.0%} of {shown_size(flat.nbytes)}"
                print(progress, end="", file=sys.stderr, flush=True)
                has_shown = True
            yield slice(first, first + step)
    finally:
        if has_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
