"""What all `Context` objects on one driver context share."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_ulonglong, c_void_p
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.core.device import Device
from rawcuda.core.in_flight import InFlight
from rawcuda.core.registry import Registry
from rawcuda.errors import ClosedError, CudaError

if TYPE_CHECKING:
    from rawcuda.core.graph import Recording
    from rawcuda.core.lifetime import Owner, Release, Resource
    from rawcuda.core.pool import Reservoir
    from rawcuda.core.queues import Queue
    from rawcuda.core.staging import Staging

# By the context's id, never its handle: a reset gives the same handle to a new context.
STATES: dict[tuple[raw.Api, int], ContextState] = {}
_claiming = threading.RLock()

_GONE = (raw.CUDA_SUCCESS, raw.CUDA_ERROR_CONTEXT_IS_DESTROYED, raw.CUDA_ERROR_INVALID_CONTEXT)


class ReadyCalls:
    """The functions on the busiest paths, bound without `argtypes`; see `Api._bare`."""

    def __init__(self, cu: raw.Api) -> None:
        self.get_id = cu._bare("cuCtxGetId")
        self.push, self.pop = cu._bare("cuCtxPushCurrent"), cu._bare("cuCtxPopCurrent")
        self.query, self.wait = cu._bare("cuStreamQuery"), cu._bare("cuStreamSynchronize")
        self.wait_for_context = cu._bare("cuCtxSynchronize")
        self.launch = cu._bare("cuLaunchKernelEx")
        self.to_device, self.to_host = cu._bare("cuMemcpyHtoDAsync"), cu._bare("cuMemcpyDtoHAsync")


class ContextState:
    def __init__(self, device: Device, handle: int, context_id: int, is_primary: bool) -> None:
        self.cu = device._cu
        self.device = device
        self.handle = handle
        self.id = context_id
        self.is_primary = is_primary
        self.process = os.getpid()
        self.fate = ""
        # A driver that follows the program, as debug mode's does, can say where that is now.
        self.locate: Callable[[], object] | None = getattr(self.cu.driver, "_locate", None)

        self.registry = Registry()
        self.resident: dict[str, Owner[Resource]] = {}
        self.detached: set[Resource] = set()
        self.children: set[weakref.ref[Resource]] = set()
        self.unreleased: dict[int, Release] = {}
        self.garbage: list[Release] = []
        self.buffer_kinds: dict[object, object] = {}

        self.in_flight = InFlight(self.cu)
        self.callback_errors: deque[BaseException] = deque()
        self.staging: Staging | None = None
        self.pools: weakref.WeakSet[Reservoir] = weakref.WeakSet()

        self.captures: dict[int, Recording] = {}  # by thread
        # Waiting for the whole context would spoil a capture, so each excludes the other.
        self.capture_lock = threading.RLock()
        self.queues: weakref.WeakSet[Queue] = weakref.WeakSet()
        self.ticket: object = True  # as a `Queue` has, since this stands for its own stream

        self._claims = 0
        self._give_back: Callable[[], None] | None = None
        self.calls = ReadyCalls(self.cu)
        self.id_now = c_ulonglong()
        self.ready_handle = c_void_p.from_param(handle)
        self.id_arguments = self.ready_handle, byref(self.id_now)

        # One stream for every Context here, so that their launches on shared buffers are ordered.
        stream = raw.CUstream()
        with self.active() as cu:
            cu.cuStreamCreate(stream, raw.CU_STREAM_DEFAULT)
        self.stream: int = stream.value or 0
        self.ready_stream = c_void_p.from_param(self.stream)
        self.streams = [(self.stream, self.ready_stream)]
        self.streams_lock = threading.RLock()

    @property
    def state(self) -> ContextState:
        return self

    @classmethod
    def claim(
        cls, device: Device, handle: int, give_back: Callable[[], None] | None, is_primary: bool
    ) -> ContextState:
        """The state of a driver context. `give_back` undoes the caller's retain or create, if any."""
        try:
            context_id = c_ulonglong()
            device._cu.cuCtxGetId(handle, context_id)
            key = device._cu, context_id.value
            with _claiming:
                if key not in STATES:
                    for stale in [s for s in STATES.values() if (s.cu, s.handle) == (device._cu, handle)]:
                        stale._lose()
                    STATES[key] = cls(device, handle, context_id.value, is_primary)
                state = STATES[key]
                state._claims += 1
                if state._give_back is None:
                    state._give_back, give_back = give_back, None
                return state
        finally:
            if give_back:  # either this failed, or the state has its one retain already
                give_back()

    def unclaim(self) -> None:
        with _claiming:
            self._claims -= 1
            if self._claims:
                return
            del STATES[self.cu, self.id]
        self.resident.clear()
        try:
            with self.active() as cu:
                self.in_flight.close()
                if self.staging:
                    self.staging.close()
                cu.cuStreamDestroy(self.stream)
        finally:
            # A retain outlasts a reset, but a context that was destroyed must not be destroyed again.
            if self._give_back and (self.is_primary or not self.fate):
                self._give_back()

    def track(self, stream: int) -> Callable[[], None]:
        """Have synchronous calls wait for a stream, until the function that this returns is called."""
        entry = stream, c_void_p.from_param(stream)

        def untrack() -> None:
            with self.streams_lock:
                self.streams.remove(entry)

        with self.streams_lock:
            self.streams.append(entry)
        return untrack

    def refuse_in_capture(self, what: str) -> None:
        if self.captures and threading.get_ident() in self.captures:
            raise CudaError(
                f"a capture only records work, so it cannot {what}; do that before or after the `with` block",
                raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
            )

    def active(self, *resources: Resource) -> Activation:
        return Activation(self, resources)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        with self.active():
            function(*arguments)

    def is_alive(self) -> bool:
        """False once another library has reset or destroyed the context."""
        if not self.fate:
            status = self.calls.get_id(*self.id_arguments)
            if not status and self.id_now.value == self.id:
                return True
            if status not in _GONE:
                raise self.cu._error("cuCtxGetId", (self.handle, self.id_now), status)
            self._lose()
        return False

    def verify(self, user: Resource | None = None) -> None:
        if not self.is_alive():
            raise ClosedError(f"{user.label if user else 'this context'} {self.fate}")

    def _lose(self) -> None:
        self.fate = "predates a reset or destruction of its driver context by other code; make it anew"
        invalidate_all(self.children, self.fate)


def invalidate_all(resources: set[weakref.ref[Resource]], fate: str) -> None:
    for reference in resources.copy():
        if resource := reference():
            resource.invalidate(fate)


class Activation:
    """A scope that holds some leases, and has the context on top of this thread's stack."""

    __slots__ = ("_leases", "_resources", "_state")

    def __init__(self, state: ContextState, resources: tuple[Resource, ...]) -> None:
        self._state = state
        self._resources = resources

    def __enter__(self) -> raw.Api:
        state = self._state
        self._leases = [resource.hold() for resource in self._resources]
        try:
            if not state.is_alive():
                state.verify(*self._resources[:1])
            if status := state.calls.push(state.ready_handle):
                raise state.cu._error("cuCtxPushCurrent", (state.handle,), status)
        except BaseException:
            del self._leases  # or the traceback would keep them
            raise
        return state.cu

    def __exit__(self, *_details: object) -> None:
        self._state.calls.pop(None)
        del self._leases
