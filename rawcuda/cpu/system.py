"""The state of one simulated machine: its contexts, their handles, and its log."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import deque
from functools import cached_property
from typing import TypeVar

from rawcuda import raw
from rawcuda.cpu.heap import Heap
from rawcuda.cpu.memory import AddressSpace, Region, RegionTable
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.work import Stream, Worker
from rawcuda.raw.failures import status_name

_Object = TypeVar("_Object")

CUDA_VERSION = 13000
COMPUTE_CAPABILITY = (9, 0)


class Context:
    """A primary context keeps its handle through a reset, but is a new object with a new id."""

    def __init__(self, system: System, device: int, flags: int, handle: int) -> None:
        self.device = device
        self.flags = flags
        self.handle = handle
        self.id = next(system.ids)
        self.is_destroyed = False
        self.space = system.space
        self.reachable_devices: set[int | None] = {device, None}
        self.default_stream = Stream(self, is_blocking=True)
        self.streams: list[Stream] = []  # destroyed ones too, until their work is done
        self.services_used: set[str] = set()
        self.limits = {
            raw.CU_LIMIT_STACK_SIZE: 1024,
            raw.CU_LIMIT_PRINTF_FIFO_SIZE: 1 << 20,
            raw.CU_LIMIT_MALLOC_HEAP_SIZE: 8 << 20,
        }

    @cached_property
    def heap(self) -> Heap:
        return Heap(self.space, self.device, self.limits[raw.CU_LIMIT_MALLOC_HEAP_SIZE], self)

    @property
    def stack_bytes(self) -> int:
        return self.limits[raw.CU_LIMIT_STACK_SIZE]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[int] = []


class System:
    def __init__(self, device_count: int, memory_bytes: int) -> None:
        self.device_count = device_count
        self.memory_bytes = memory_bytes
        self.used_bytes = [0] * device_count
        self.retains = [0] * device_count
        self.primary_flags = [0] * device_count
        self.process: int | None = None  # the one that called cuInit
        self.lock = threading.Condition()
        self.worker = Worker(self.lock)
        self.space = AddressSpace()
        self.reservations = RegionTable()
        self.thread = _Thread()
        self.log: deque[str] = deque(maxlen=100)
        self.ids = itertools.count(1)
        self.objects: dict[int, object] = {}
        self._handles = itertools.count(0x1000, 0x10)
        self.primary_handles = [self.new_handle() for _ in range(device_count)]

    def is_forked(self) -> bool:
        return self.process not in (None, os.getpid())

    def new_handle(self) -> int:
        return next(self._handles)

    def register(self, thing: object) -> int:
        self.objects[handle := self.new_handle()] = thing
        return handle

    def find(self, handle: int, kind: type[_Object]) -> _Object:
        thing = self.objects.get(handle)
        if not isinstance(thing, kind):
            raise StatusError(
                raw.CUDA_ERROR_INVALID_HANDLE, f"{handle:#x} is no live {kind.__name__.lower()}"
            )
        return thing

    def device(self, ordinal: int) -> int:
        reason = f"the ordinal must be below {self.device_count}"
        require(ordinal in range(self.device_count), reason, raw.CUDA_ERROR_INVALID_DEVICE)
        return ordinal

    def context(self, handle: int = 0) -> Context:
        """The live context of a handle, or else the thread's current one."""
        context = self.objects.get(handle or (self.thread.stack or [0])[-1])
        if not isinstance(context, Context):
            raise StatusError(raw.CUDA_ERROR_INVALID_CONTEXT)
        require(not context.is_destroyed, status=raw.CUDA_ERROR_CONTEXT_IS_DESTROYED)
        return context

    def stream(self, handle: int = 0) -> Stream:
        if handle in (0, raw.CU_STREAM_LEGACY):
            return self.context().default_stream
        reason = "the CPU driver has no per-thread default stream"
        require(handle != raw.CU_STREAM_PER_THREAD, reason, raw.CUDA_ERROR_NOT_SUPPORTED)
        return self.find(handle, Stream)

    def free(self, region: Region) -> None:
        if region.kind == "device" and region.device is not None:
            self.used_bytes[region.device] -= region.nbytes
        self.space.remove(region)

    def destroy(self, context: Context) -> None:
        """Its queued work is dropped, and all that it owns goes."""
        context.is_destroyed = True
        for stream in (context.default_stream, *context.streams):
            stream.abandon()
        for region in [region for region in self.space.spans if region.owner is context]:
            self.free(region)
        self.objects = {
            h: thing for h, thing in self.objects.items() if getattr(thing, "context", None) is not context
        }
        vars(context).pop("heap", None)

    def log_failure(self, symbol: str, error: StatusError) -> None:
        """In the form of NVIDIA's log, so that one reader serves both."""
        prefix = f"[{time.strftime('%H:%M:%S')}][{threading.get_ident()}][CUDA][E] "
        lines = [
            *error.reason.splitlines(),
            f"Returning {error.status} ({status_name(error.status)}) from {symbol}",
        ]
        self.log += (f"{prefix}{line}\n" for line in lines)
