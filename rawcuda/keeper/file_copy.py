"""Copies between files and the device through the context's pinned chunks, so host memory stays bounded."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from rawcuda.core.extension import CHUNK_BYTES, ContextState, copy_pieces

# This is called with the bytes that are done and their total, by one thread at a time.
Progress: TypeAlias = Callable[[int, int], None]


class Segment(NamedTuple):
    """A run of bytes that is in one piece both on the device and in a file."""

    address: int
    descriptor: int
    file_offset: int
    nbytes: int


def read_files(state: ContextState, segments: Iterable[Segment], progress: Progress | None = None) -> None:
    """Copy from files to the device. Raise EOFError if a file ends too soon.

    The bytes between neighbouring segments, which must not overlap, may be overwritten with zeros.
    """
    copy_pieces(state, _cut_into_pieces(segments, _read, progress), is_download=False)


def write_files(state: ContextState, segments: Iterable[Segment], progress: Progress | None = None) -> None:
    """Copy from the device to files. The bytes between neighbouring segments must be mapped."""
    copy_pieces(state, _cut_into_pieces(segments, _write, progress), is_download=True)


class _Piece:
    """The segments that share one chunk, and so one copy to or from the device."""

    def __init__(self, start: int, move: Callable[[_Piece, memoryview], None]) -> None:
        self.addresses, self._move = range(start, start), move
        self.segments: list[Segment] = []

    def add(self, segment: Segment) -> None:
        """Add a segment. One that continues the last is joined to it, which saves a system call."""
        address, descriptor, file_offset, nbytes = segment
        self.addresses = range(self.addresses.start, max(self.addresses.stop, address + nbytes))
        if self.segments:
            last = self.segments[-1]
            if last[:3] == (address - last.nbytes, descriptor, file_offset - last.nbytes):
                segment = self.segments.pop()._replace(nbytes=last.nbytes + nbytes)
        self.segments.append(segment)

    def use_chunk(self, chunk: memoryview) -> None:
        self._move(self, chunk)


def _cut_into_pieces(
    segments: Iterable[Segment], move: Callable[[_Piece, memoryview], None], progress: Progress | None
) -> list[_Piece]:
    lock, done, total = threading.Lock(), 0, 0

    def move_and_report(piece: _Piece, chunk: memoryview) -> None:
        nonlocal done
        move(piece, chunk)
        if progress:
            with lock:
                done += sum(segment.nbytes for segment in piece.segments)
                progress(done, total)

    pieces: list[_Piece] = []
    for address, descriptor, file_offset, nbytes in sorted(segments):
        total += nbytes
        while nbytes:
            if not (pieces and 0 <= address - pieces[-1].addresses.start < CHUNK_BYTES):
                pieces.append(_Piece(address, move_and_report))
            count = min(nbytes, pieces[-1].addresses.start + CHUNK_BYTES - address)
            pieces[-1].add(Segment(address, descriptor, file_offset, count))
            address, file_offset, nbytes = address + count, file_offset + count, nbytes - count
    return pieces


def _read(piece: _Piece, chunk: memoryview) -> None:
    filled = 0
    for address, descriptor, file_offset, nbytes in piece.segments:
        start = address - piece.addresses.start
        chunk[filled:start] = bytes(start - filled)  # Other processes must not see what the chunk last held.
        filled = start
        while filled < start + nbytes:
            count = os.preadv(descriptor, [chunk[filled : start + nbytes]], file_offset + filled - start)
            if not count:
                raise EOFError
            filled += count


def _write(piece: _Piece, chunk: memoryview) -> None:
    for address, descriptor, file_offset, nbytes in piece.segments:
        start = address - piece.addresses.start
        write_at(descriptor, chunk[start : start + nbytes], file_offset)


def write_at(descriptor: int, data: memoryview, file_offset: int) -> None:
    """Write all the bytes, however many calls that takes."""
    while data:
        count = os.pwrite(descriptor, data, file_offset)
        data, file_offset = data[count:], file_offset + count
