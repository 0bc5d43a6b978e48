""".npy files to and from the device, a piece at a time."""

from __future__ import annotations

import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.layout import Order
from rawcuda.core.values import Array
from rawcuda.errors import ArgumentError

PIECE_BYTES = 256 << 20
QUIET_SECONDS = 0.5


def open_array(path: Path) -> tuple[Array, Order]:
    """The file's array, mapped and not yet read, and the order that it is stored in."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, SyntaxError) as error:
        with path.open("rb") as file:
            hint = "; it is an archive, as from np.savez" if file.read(2) == b"PK" else ""
        raise ArgumentError(f"{path} is no whole .npy file of plain data: {error}{hint}") from None
    return np.asarray(array), "C" if array.flags.c_contiguous else "F"


def upload(target: Buffer, array: Array, title: str) -> None:
    """Into a buffer with no gaps, of the array's shape and order."""
    ours, theirs = _flat(target), array.reshape(-1, order=target._layout.order)
    for piece in _pieces(ours, title):
        ours[piece].write(theirs[piece])


def download(source: Buffer, file: IO[bytes], title: str) -> None:
    """From a buffer with no gaps."""
    np.lib.format.write_array_header_2_0(
        file,
        {
            "descr": np.lib.format.dtype_to_descr(source.dtype),
            "fortran_order": source._layout.order == "F",
            "shape": source.shape,
        },
    )
    flat = _flat(source)
    for piece in _pieces(flat, title):
        file.write(flat[piece].download().view(np.uint8).data)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the path's place only if the block ends well."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ArgumentError(f"{path} is no regular file")
    try:
        folder = tempfile.TemporaryDirectory(dir=target.parent, prefix=".rawcuda-")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    with folder:
        draft = Path(folder.name, "draft")
        with draft.open("wb") as file:
            yield file
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)


def shown_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"


def _flat(buffer: Buffer) -> Buffer:
    return buffer.view(buffer.dtype, math.prod(buffer.shape))


def _pieces(flat: Buffer, title: str) -> Iterator[slice]:
    """On a terminal, a long transfer shows its progress."""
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
