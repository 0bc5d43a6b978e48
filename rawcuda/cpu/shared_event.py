"""The part of an interprocess event that all its processes see. It is a Linux memfd."""

from __future__ import annotations

import os
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from functools import partial

from rawcuda import raw
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.work import Task
from rawcuda.memfd import create_memfd

# The file has the number of recordings, the number of those that have happened, and a random token.
_RECORDED, _HAPPENED, _TOKEN = 0, 8, 16
# An IPC handle has the creator's process id, its descriptor of the file, and the token.
_HANDLE = struct.Struct("<QQQ40x")
_POLL_SECONDS = 0.001


class SharedEvent:
    """Counts the recordings of an event, whichever process makes them."""

    def __init__(self, descriptor: int, handle: bytes) -> None:
        self._descriptor, self.handle = descriptor, handle
        self._waits: dict[int, Task] = {}  # This has the task that waits for the latest recording.
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls) -> SharedEvent:
        reason = "the CPU driver has interprocess events only on Linux"
        require(sys.platform == "linux", reason, raw.CUDA_ERROR_NOT_SUPPORTED)
        descriptor, token = create_memfd(b"rawcuda event"), int.from_bytes(os.urandom(8))
        event = cls(descriptor, _HANDLE.pack(os.getpid(), descriptor, token))
        event._write(_TOKEN, token)
        return event

    @classmethod
    def open(cls, handle: bytes) -> SharedEvent:
        process, number, token = _HANDLE.unpack(handle)
        reason = "a process cannot open its own event"
        require(process != os.getpid(), reason, raw.CUDA_ERROR_INVALID_CONTEXT)
        path, reason = f"/proc/{process}/fd/{number}", "the event no longer exists"
        try:
            # The number may belong to another file by now, and opening that could disturb it.
            is_event = os.readlink(path).startswith("/memfd:rawcuda event")  # noqa: PTH115
            require(is_event, reason, raw.CUDA_ERROR_INVALID_HANDLE)
            event = cls(os.open(path, os.O_RDWR), handle)
        except OSError:
            raise StatusError(raw.CUDA_ERROR_INVALID_HANDLE, reason) from None
        require(event._read(_TOKEN) == token, reason, raw.CUDA_ERROR_INVALID_HANDLE)
        return event

    def record(self, task: Task) -> None:
        """Make the event happen when an unfinished task is done."""
        self._write(_RECORDED, count := self._read(_RECORDED) + 1)
        self._waits = {count: task}
        task.done_callbacks.append(partial(self._mark_happened, count))

    def tasks(self) -> list[Task]:
        """Return a task that ends when the latest recording has happened, unless it already has."""
        count = self._read(_RECORDED)
        if self._read(_HAPPENED) >= count:
            return []
        if count not in self._waits:
            self._waits = {count: Task(self._wait_for(count), [])}
        return [self._waits[count]]

    def _mark_happened(self, count: int) -> None:
        self._write(_HAPPENED, max(count, self._read(_HAPPENED)))

    def _wait_for(self, count: int) -> Iterator[None]:
        while self._read(_HAPPENED) < count:
            time.sleep(_POLL_SECONDS)
            yield

    def _read(self, offset: int) -> int:
        return int.from_bytes(os.pread(self._descriptor, 8, offset))

    def _write(self, offset: int, value: int) -> None:
        os.pwrite(self._descriptor, value.to_bytes(8), offset)
