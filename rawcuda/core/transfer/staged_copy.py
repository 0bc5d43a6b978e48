"""Copies large pageable arrays through pinned chunks on several threads.

The driver stages such a copy too, but on one thread, which cannot keep the bus busy. Here each thread has two
chunks, and fills or empties one while the other is on the bus.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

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
    copy = _Copy(state, plan, array)
    if not (pairs := staging.take(len(copy.pieces))):
        return False
    copy.run(pairs, lambda: staging.give_back(pairs))
    return True


class _Copy:
    """One staged copy, which is cut into pieces that the threads take in turn."""

    def __init__(self, state: ContextState, plan: Plan, array: Array) -> None:
        self._state, self._plan, self._array = state, plan, array
        self._errors: list[Exception] = []
        self._is_download = plan.to_side == HOST
        to, source = next(plan.starts())
        self._host, self._device = (to, source) if self._is_download else (source, to)
        self._row_bytes = plan.width if plan.rows.length > 1 else 1
        share = min(max(array.nbytes // (2 * _thread_count()), _MIN_PIECE_BYTES), CHUNK_BYTES)
        self._piece_bytes = max(share // self._row_bytes, 1) * self._row_bytes
        # These are offsets in the array. They are reversed because the threads pop them.
        self.pieces = list(reversed(range(0, array.nbytes, self._piece_bytes)))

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
            ctypes.memmove(chunk.address, self._host + piece.start, len(piece))
            self._queue(chunk, piece)
            chunk, other = other, chunk
        self._wait(chunk)
        self._wait(other)

    def _download(self, chunk: _Chunk, other: _Chunk) -> None:
        arriving = range(0)
        while (piece := self._next_piece()) or arriving:
            if piece:
                self._queue(chunk, piece)
            if arriving:
                self._wait(other)
                ctypes.memmove(self._host + arriving.start, other.address, len(arriving))
            chunk, other, arriving = other, chunk, piece

    def _next_piece(self) -> range:
        try:
            start = self.pieces.pop()
        except IndexError:
            return range(0)
        return range(start, min(start + self._piece_bytes, self._array.nbytes))

    def _queue(self, chunk: _Chunk, piece: range) -> None:
        plan, rows = self._plan, self._plan.rows
        pitch = 1 if rows.length == 1 else rows.from_stride if self._is_download else rows.to_stride
        device = self._device + piece.start // self._row_bytes * pitch
        ends = (chunk.address, device) if self._is_download else (device, chunk.address)
        name, arguments = plan.call(*ends, len(piece) // self._row_bytes)
        if rows.length == 1:
            arguments = (*ends, len(piece))
        succeeds(self._state.cu, f"{name}Async", *arguments, chunk.stream)

    def _wait(self, chunk: _Chunk) -> None:
        succeeds(self._state.cu, "cuStreamSynchronize", chunk.stream)


@cache
def _thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, MAX_THREADS)


@cache
def _threads() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(MAX_THREADS, "rawcuda-staging")
