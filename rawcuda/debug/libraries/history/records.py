"""What other libraries have allocated, freed, created and launched, and where."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rawcuda.debug.libraries.history.allocators import Allocator, ArrayRecord, last_array
from rawcuda.debug.libraries.history.calls import Call, Caller
from rawcuda.ptx.names import source_name
from rawcuda.spans import Span, SpanTable

# For each function that allocates, this has the kind of memory and whether its context owns it.
_ALLOCATORS = {
    "cuMemAlloc": ("device", True),
    "cuMemAllocPitch": ("device", True),
    "cuMemAllocManaged": ("managed", True),
    "cuMemAllocAsync": ("device", False),
    "cuMemAllocFromPoolAsync": ("device", False),
    "cuMemMap": ("device", False),
    "cuMemAllocHost": ("pinned", True),
    "cuMemHostAlloc": ("pinned", True),
    "cuMemHostRegister": ("pinned", True),
}
_FREES = ("cuMemFree", "cuMemFreeAsync", "cuMemFreeHost", "cuMemHostUnregister", "cuMemUnmap")
_CREATORS = ("cuStreamCreate", "cuStreamCreateWithPriority", "cuEventCreate", "cuModuleGetFunction")
_DESTROYERS = ("cuStreamDestroy", "cuEventDestroy")
# The runtime library starts the driver unseen, and then counts the devices.
_STARTERS = ("cuInit", "cuDeviceGetCount")
RECORDED_FUNCTIONS = (*_STARTERS, *_ALLOCATORS, *_FREES, *_CREATORS, *_DESTROYERS)

_MAX_FREED, _MAX_LAUNCHES, _MAX_NAME_LENGTH = 65536, 8, 80


@dataclass(eq=False)
class ContextRecord:
    """A context. `number` is 0 until a call has been made in it."""

    made: Caller | None
    number: int = 0
    destroyed: Caller | None = None
    allocations: set[AllocationRecord] = field(default_factory=set)

    def __str__(self) -> str:
        name = f"context {self.number}" if self.number else "a context"
        return f"{name} (made {self.made})" if self.made else name


@dataclass(eq=False)
class AllocationRecord(Span):
    """One allocation of the driver's. A library may cut many arrays from it."""

    kind: str
    made: Caller
    context: ContextRecord | None
    freed: str = ""  # Once it is freed, this says how and where.
    previous: AllocationRecord | None = None  # This had some of the same addresses before.

    def history(self) -> str:
        """Return a phrase such as "allocated by CuPy at a.py:3 and freed by CuPy at a.py:7"."""
        made = f"allocated {self.made}" + (f" in {self.context}" if self.context else "")
        return f"{made}, and {self.freed}" if self.freed else made


@dataclass
class HandleRecord:
    """A stream, an event or a function."""

    made: Caller
    context: ContextRecord | None
    destroyed: Caller | None = None


class LaunchRecord(NamedTuple):
    """Consecutive launches of one kernel from one line."""

    symbol: str
    caller: Caller
    repeats: int


class History:
    """The records of this process. Only the relay's thread changes them.

    `catch_up` waits until they cover every call that has returned.
    """

    def __init__(self) -> None:
        self.is_on = False
        self.started: Caller | None = None
        self.catch_up: Callable[[], None] = lambda: None
        self.allocators: dict[str, Allocator] = {}  # The adapters add these, under their library's name.
        self.contexts: dict[int, ContextRecord] = {}
        self.handles: dict[int, HandleRecord] = {}
        self.launches = deque[LaunchRecord](maxlen=_MAX_LAUNCHES)
        self._allocations = SpanTable[AllocationRecord]()
        self._freed = deque[AllocationRecord]()
        self._lock = threading.RLock()

    def allocations_near(self, address: int, margin: int = 0) -> list[AllocationRecord]:
        """Return the live and freed allocations that come within `margin` bytes of an address."""
        self.catch_up()
        with self._lock:
            return self._allocations.overlapping(address - margin, 2 * margin + 1)

    def array_at(self, allocation: AllocationRecord, address: int) -> ArrayRecord | None:
        """Return the array that has or last had an address in an allocation, if its library says."""
        allocator = self.allocators.get(library := allocation.made.library)
        return last_array(allocator, library, address) if allocator else None

    def add_context(self, handle: int, caller: Caller) -> None:
        self.contexts[handle] = ContextRecord(caller)

    def number_context(self, handle: int, number: int) -> None:
        """Note a context's number. A context that was made before the history began gets its record here."""
        context = self.contexts.get(handle) or self.contexts.setdefault(handle, ContextRecord(None))
        context.number = context.number or number

    def destroy_context(self, handle: int, caller: Caller) -> None:
        if context := self.contexts.get(handle):
            context.destroyed = caller
            for allocation in list(context.allocations):
                self._free(allocation, f"destroyed with its context {caller}")

    def add_launch(self, symbol: str, caller: Caller) -> None:
        is_repeat = self.launches and self.launches[-1][:2] == (symbol, caller)
        self.launches.append(
            LaunchRecord(symbol, caller, self.launches.pop().repeats + 1 if is_repeat else 1)
        )

    def add_call(self, call: Call) -> None:
        """Record a successful call of one of `RECORDED_FUNCTIONS`."""
        name, context = call.function.name, self.contexts.get(call.context)
        first = _number(next(iter(call.arguments.values())))
        if name in _STARTERS:
            self.started = self.started or call.caller
        elif name in _ALLOCATORS:
            kind, is_owned = _ALLOCATORS[name]
            label = f"{kind} memory" if kind != "pinned" else "pinned host memory"
            allocation = AllocationRecord(first, _size(call.arguments), label, kind, call.caller, context)
            self._allocate(allocation)
            if context and is_owned:
                context.allocations.add(allocation)
            self._start_allocator(call.caller.library)
        elif name in _FREES:
            for allocation in self._allocations.overlapping(first, call.arguments.get("size", 1)):
                self._free(allocation, f"freed {call.caller}")
        elif name in _CREATORS:
            self.handles[first] = HandleRecord(call.caller, context)
        elif handle := self.handles.get(first):
            handle.destroyed = call.caller

    def _start_allocator(self, library: str) -> None:
        if (allocator := self.allocators.get(library)) and allocator.start:
            self.allocators[library] = allocator._replace(start=None)
            allocator.start()

    def _allocate(self, allocation: AllocationRecord) -> None:
        with self._lock:
            for older in self._allocations.overlapping(allocation.start, allocation.nbytes):
                self._free(older, "freed at an unknown line")
                self._forget(older)
                allocation.previous = older
            self._allocations.add(allocation)

    def _free(self, allocation: AllocationRecord, how: str) -> None:
        if allocation.freed:
            return
        allocation.freed, allocation.previous = how, None
        if allocation.context:
            allocation.context.allocations.discard(allocation)
        self._freed.append(allocation)
        if len(self._freed) > _MAX_FREED:
            self._forget(self._freed.popleft())

    def _forget(self, allocation: AllocationRecord) -> None:
        with self._lock:
            if self._allocations.find(allocation.start, 0) is allocation:
                self._allocations.remove(allocation)


HISTORY = History()


def kernel_name(symbol: str) -> str:
    """Return a kernel's name without its template arguments, which can run to thousands of characters."""
    return source_name(symbol).short.partition("<")[0][:_MAX_NAME_LENGTH]


def _number(value: Any) -> int:
    """Return an address or a handle, or the one that a call has stored through a pointer."""
    value = getattr(value, "contents", value)
    return getattr(value, "value", value) or 0


def _size(arguments: dict[str, Any]) -> int:
    if "pPitch" in arguments:
        return _number(arguments["pPitch"]) * int(arguments["Height"])
    return int(arguments.get("bytesize", arguments.get("size", 0)))
