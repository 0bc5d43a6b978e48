"""Copies large pageable arrays, and files, through pinned chunks on several threads.

The driver stages such a copy too, but on one thread, which cannot keep the bus busy. Here each thread has two
chunks, and fills or empties one while the other is on the bus.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.synchronize import finish_despite_ctrl_c
from rawcuda.core.memory.pointer_queries import memory_kind
from rawcuda.core.transfer.copy_plan import HOST, Plan
from rawcuda.core.types.dtypes import Array
from rawcuda.errors import OutOfMemoryError
from rawcuda.raw.calls import succeeds

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

# For smaller arrays, the driver's own copy of pageable memory is faster.
MIN_STAGED_BYTES = 32 << 20
CHUNK_BYTES = 4 << 20
MAX_THREADS = 12

# With smaller pieces, threads spend their time waiting for the GIL.
_MIN_PIECE_BYTES = 2 << 20


class _Chunk(NamedTuple):
    """Pinned memory, and the stream on which it is copied to or from the device."""

    address: int
    stream: int


class HostPiece(Protocol):
    """A run of at most CHUNK_BYTES device bytes, whose other end is on the host but is not an array."""

    @property
    def addresses(self) -> range:
        """The device addresses."""

    def use_chunk(self, chunk: memoryview) -> None:
        """Fill the chunk for an upload, or store what a download has put in it. Any thread may call this."""


_Piece = TypeVar("_Piece")


class Staging:
    """A context's pairs of chunks. Each is made when it is first needed, and kept until the context goes."""

    def __init__(self, state: ContextState) -> None:
        self.pairs: list[tuple[_Chunk, ...]] = []
        self._idle: list[tuple[_Chunk, ...]] = []
        self._cu = state.cu
        state.on_close.append(self.close)
        self._lock = threading.Lock()

    def take(self, count: int) -> list[tuple[_Chunk, ...]]:
        """Return `count` pairs, or fewer if other copies are using them or the host cannot pin any more."""
        with self._lock:
            with contextlib.suppress(OutOfMemoryError):
                while len(self._idle) < count and len(self.pairs) < _thread_count():
                    self._add_pair()
            taken, self._idle = self._idle[:count], self._idle[count:]
            return taken

    def take_at_least_one(self, count: int) -> list[tuple[_Chunk, ...]]:
        """Do as `take` does, but wait if need be. Raises OutOfMemoryError if the host cannot pin a pair."""
        while not (taken := self.take(count)):
            with self._lock:
                if not self.pairs:
                    self._add_pair()
            time.sleep(0.001)
        return taken

    def give_back(self, pairs: list[tuple[_Chunk, ...]]) -> None:
        with self._lock:
            self._idle[:0] = pairs

    def close(self) -> None:
        for pair in self.pairs:
            self._free(pair[0].address, [chunk.stream for chunk in pair])

    def _add_pair(self) -> None:
        self._cu.cuMemHostAlloc(memory := ctypes.c_void_p(), 2 * CHUNK_BYTES, 0)
        address, streams = memory.value or 0, list[int]()
        try:
            for _ in range(2):
                self._cu.cuStreamCreate(stream := raw.CUstream(), raw.CU_STREAM_NON_BLOCKING)
                streams.append(stream.value or 0)
        except BaseException:
            self._free(address, streams)
            raise
        self.pairs.append(pair := tuple(map(_Chunk, (address, address + CHUNK_BYTES), streams)))
        self._idle.append(pair)

    def _free(self, address: int, streams: list[int]) -> None:
        for stream in streams:
            self._cu.unchecked.cuStreamDestroy(stream)
        self._cu.unchecked.cuMemFreeHost(address)


def try_staged(state: ContextState, plan: Plan, array: Array, stream: int) -> bool:
    """Copy between a contiguous array and the device, after the work in `stream`.

    Return False, having copied nothing, if the driver's own copy is the better one.
    """
    cu, is_run = state.cu, plan.rows.length == 1
    if not plan.is_one_rectangle or not (is_run or plan.width <= CHUNK_BYTES):
        return False
    if memory_kind(cu, array.ctypes.data):  # The array is pinned already.
        return False
    staging = state.part(Staging)
    cu.cuStreamSynchronize(stream)
    copy = _ArrayCopy(state, plan, array)
    if not (pairs := staging.take(len(copy.pieces))):
        return False
    copy.run(pairs, lambda: staging.give_back(pairs))
    return True


def copy_pieces(state: ContextState, pieces: Sequence[HostPiece], *, is_download: bool) -> None:
    """Copy pieces to or from the device, and wait for that. The caller must have waited for earlier work."""
    if pieces:
        staging = state.part(Staging)
        copy = _PieceCopy(state, pieces, is_download)
        pairs = staging.take_at_least_one(len(pieces))
        copy.run(pairs, lambda: staging.give_back(pairs))


class _Copy(Generic[_Piece]):
    """One staged copy, which is cut into pieces that the threads take in turn."""

    def __init__(self, state: ContextState, pieces: Sequence[_Piece], is_download: bool) -> None:
        self._state, self._is_download = state, is_download
        self._errors: list[Exception] = []
        self.pieces = list(reversed(pieces))  # The threads pop them.

    def run(self, pairs: list[tuple[_Chunk, ...]], give_back: Callable[[], None]) -> None:
        """Copy all pieces.

        This thread works too. Even after an error, the others have stopped when it returns.
        """
        at_work = [threading.Lock() for _ in pairs[1:]]

        def finish() -> None:
            self.pieces.clear()
            for lock in at_work:
                with lock:  # Each thread has at most one piece left, and one that starts later finds none.
                    pass
            for chunk in pairs[0]:
                self._state.cu.unchecked.cuStreamSynchronize(chunk.stream)

        try:
            with contextlib.suppress(RuntimeError):  # Python starts no new threads at exit.
                for lock, pair in zip(at_work, pairs[1:], strict=True):
                    _threads().submit(self._help, lock, pair)
            self._work(*pairs[0])
        finally:
            try:
                finish_despite_ctrl_c(finish)
            finally:
                give_back()
        if self._errors:
            raise self._errors.pop()

    def _help(self, at_work: threading.Lock, pair: tuple[_Chunk, ...]) -> None:
        state = self._state
        with at_work:
            if not self.pieces:
                return
            try:
                with state.activated():
                    self._work(*pair)
            except Exception as error:
                self._errors.append(error)
                self.pieces.clear()
                for chunk in pair:
                    state.cu.unchecked.cuStreamSynchronize(chunk.stream)

    def _work(self, chunk: _Chunk, other: _Chunk) -> None:
        (self._download if self._is_download else self._upload)(chunk, other)

    def _upload(self, chunk: _Chunk, other: _Chunk) -> None:
        while piece := self._next_piece():
            self._wait(chunk)
            self._use(chunk, piece)
            self._queue(chunk, piece)
            chunk, other = other, chunk
        self._wait(chunk)
        self._wait(other)

    def _download(self, chunk: _Chunk, other: _Chunk) -> None:
        arriving = None
        while (piece := self._next_piece()) or arriving:
            if piece:
                self._queue(chunk, piece)
            if arriving:
                self._wait(other)
                self._use(other, arriving)
            chunk, other, arriving = other, chunk, piece

    def _next_piece(self) -> _Piece | None:
        try:
            return self.pieces.pop()
        except IndexError:
            return None

    def _wait(self, chunk: _Chunk) -> None:
        succeeds(self._state.cu, "cuStreamSynchronize", chunk.stream)

    def _use(self, chunk: _Chunk, piece: _Piece) -> None:
        """Move a piece between the host and a chunk."""
        raise NotImplementedError

    def _queue(self, chunk: _Chunk, piece: _Piece) -> None:
        """Queue the copy of a piece between a chunk and the device."""
        raise NotImplementedError


class _PieceCopy(_Copy[HostPiece]):
    """A staged copy of pieces that fill or empty the chunks themselves."""

    def _use(self, chunk: _Chunk, piece: HostPiece) -> None:
        memory = (ctypes.c_char * CHUNK_BYTES).from_address(chunk.address)
        piece.use_chunk(memoryview(memory).cast("B")[: len(piece.addresses)])

    def _queue(self, chunk: _Chunk, piece: HostPiece) -> None:
        cu, device, nbytes = self._state.cu, piece.addresses.start, len(piece.addresses)
        if self._is_download:
            succeeds(cu, "cuMemcpyDtoHAsync", chunk.address, device, nbytes, chunk.stream)
        else:
            succeeds(cu, "cuMemcpyHtoDAsync", device, chunk.address, nbytes, chunk.stream)


class _ArrayCopy(_Copy[range]):
    """A staged copy of an array. Each piece is a range of offsets in the array."""

    def __init__(self, state: ContextState, plan: Plan, array: Array) -> None:
        self._plan, self._array, is_download = plan, array, plan.to_side == HOST
        to, source = next(plan.starts())
        self._host, self._device = (to, source) if is_download else (source, to)
        self._row_bytes = plan.width if plan.rows.length > 1 else 1
        share = min(max(array.nbytes // (2 * _thread_count()), _MIN_PIECE_BYTES), CHUNK_BYTES)
        step, offsets = max(share // self._row_bytes, 1) * self._row_bytes, range(array.nbytes)
        super().__init__(state, [offsets[start : start + step] for start in offsets[::step]], is_download)

    def _use(self, chunk: _Chunk, piece: range) -> None:
        host = self._host + piece.start
        ctypes.memmove(*((host, chunk.address) if self._is_download else (chunk.address, host)), len(piece))

    def _queue(self, chunk: _Chunk, piece: range) -> None:
        plan, rows = self._plan, self._plan.rows
        pitch = 1 if rows.length == 1 else rows.from_stride if self._is_download else rows.to_stride
        device = self._device + piece.start // self._row_bytes * pitch
        ends = (chunk.address, device) if self._is_download else (device, chunk.address)
        name, arguments = plan.call(*ends, len(piece) // self._row_bytes)
        if rows.length == 1:
            arguments = (*ends, len(piece))
        succeeds(self._state.cu, f"{name}Async", *arguments, chunk.stream)


@cache
def _thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, MAX_THREADS)


@cache
def _threads() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(MAX_THREADS, "rawcuda-staging")
