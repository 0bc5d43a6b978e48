"""The state of one simulated machine: its memory, its handles, and its log."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import deque
from typing import TypeVar

from rawcuda import raw
from rawcuda.cpu.capture_modes import CaptureModes
from rawcuda.cpu.context import Context, Stream
from rawcuda.cpu.memory import AddressSpace, Pool, Region, RegionTable
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.work import Worker
from rawcuda.raw.failures import status_name

_Object = TypeVar("_Object")

CUDA_VERSION = 13000
COMPUTE_CAPABILITY = (9, 0)


class _ThreadState(threading.local):
    """The handles on one thread's stack of current contexts."""

    def __init__(self) -> None:
        self.stack: list[int] = []


class System:
    """Everything that one `CpuDriver` knows. Each driver call holds `lock` while it uses this."""

    def __init__(self, device_count: int, memory_bytes: int, multiprocessors: int) -> None:
        self.device_count = device_count
        self.multiprocessors = multiprocessors
        self.memory_bytes = memory_bytes
        self.used_bytes = [0] * device_count
        self.retain_counts = [0] * device_count
        self.primary_flags = [0] * device_count
        self.initialized_pid: int | None = None  # This process called cuInit.
        self.lock = threading.Condition()
        self.worker = Worker(self.lock)
        self.capture_modes = CaptureModes()
        self.space = AddressSpace()
        self.reservations = RegionTable()
        self.thread = _ThreadState()
        self.log: deque[str] = deque(maxlen=100)
        self.objects: dict[int, object] = {}  # This maps each live handle to what it refers to.
        self._context_ids = itertools.count(1)
        self._handles = itertools.count(0x1000, 0x10)
        self.primary_handles = [next(self._handles) for _ in range(device_count)]

    def is_forked(self) -> bool:
        return self.initialized_pid not in (None, os.getpid())

    def register(self, target: object) -> int:
        """Return a new handle for an object. If it has a `context`, the handle ends with that context."""
        self.objects[handle := next(self._handles)] = target
        if context := getattr(target, "context", None):
            context.owned_handles.add(handle)
        return handle

    def unregister(self, handle: int, kind: type[_Object]) -> _Object:
        """End a handle, and return what it referred to. Raises StatusError as `find` does."""
        target = self.find(handle, kind)
        del self.objects[handle]
        if context := getattr(target, "context", None):
            context.owned_handles.remove(handle)
        return target

    def find(self, handle: int, kind: type[_Object]) -> _Object:
        """Return what a handle refers to. Raises StatusError unless that is a live object of this kind."""
        target = self.objects.get(handle)
        if not isinstance(target, kind):
            reason = f"{handle:#x} is not the handle of a live {kind.__name__.lower()}"
            raise StatusError(raw.CUDA_ERROR_INVALID_HANDLE, reason)
        return target

    def device(self, ordinal: int) -> int:
        """Check a device ordinal, and return it."""
        reason = f"the device ordinal must be 0 to {self.device_count - 1}, got {ordinal}"
        require(ordinal in range(self.device_count), reason, raw.CUDA_ERROR_INVALID_DEVICE)
        return ordinal

    def context(self, handle: int = 0) -> Context:
        """Return the live context of a handle or, for a handle of 0, the thread's current context."""
        context = self.objects.get(handle or (self.thread.stack or [0])[-1])
        if not isinstance(context, Context):
            raise StatusError(raw.CUDA_ERROR_INVALID_CONTEXT)
        require(not context.is_destroyed, status=raw.CUDA_ERROR_CONTEXT_IS_DESTROYED)
        return context

    def stream(self, handle: int = 0) -> Stream:
        """Return the stream of a handle, which may stand for the current context's default stream."""
        if handle in (0, raw.CU_STREAM_LEGACY):
            return self.context().default_stream
        reason = "the CPU driver has no per-thread default stream"
        require(handle != raw.CU_STREAM_PER_THREAD, reason, raw.CUDA_ERROR_NOT_SUPPORTED)
        return self.find(handle, Stream)

    def create_context(self, device: int, flags: int, handle: int = 0) -> Context:
        """Create a context, under a new handle unless one is given."""
        handle = handle or next(self._handles)
        context = Context(
            handle, next(self._context_ids), device, self.multiprocessors, flags, self.space, self.worker
        )
        self.objects[handle] = context
        return context

    def destroy_context(self, context: Context) -> None:
        """Drop a context's queued work and captures, and free all that it owns."""
        context.destroy()
        for capture in set(context.capturing_streams.values()):
            self.capture_modes.end(capture)
        for region in self.space.owned_by(context):
            self.free(region)
        while context.owned_handles:
            del self.objects[context.owned_handles.pop()]

    def free(self, region: Region) -> None:
        if region.kind == "device" and region.device is not None:
            self.used_bytes[region.device] -= region.allocated_bytes
        if isinstance(region.owner, Pool):
            region.owner.used_bytes -= region.allocated_bytes
        self.space.remove(region)

    def log_failure(self, symbol: str, error: StatusError) -> None:
        """Log an error in the format of NVIDIA's driver, so that the same code can read both logs."""
        prefix = f"[{time.strftime('%H:%M:%S')}][{threading.get_ident()}][CUDA][E] "
        lines = [
            *error.reason.splitlines(),
            f"Returning {error.status} ({status_name(error.status)}) from {symbol}",
        ]
        self.log += (f"{prefix}{line}\n" for line in lines)
