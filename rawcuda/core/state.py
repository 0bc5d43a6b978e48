"""What all `Context` objects on one driver context share."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_ulonglong, c_void_p
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.core.device import Device
from rawcuda.core.registry import Registry
from rawcuda.errors import ClosedError

if TYPE_CHECKING:
    from rawcuda.core.lifetime import Owner, Release, Resource

# By the context's id, never its handle: a reset gives the same handle to a new context.
STATES: dict[tuple[raw.Api, int], ContextState] = {}
_claiming = threading.RLock()

_GONE = (raw.CUDA_SUCCESS, raw.CUDA_ERROR_CONTEXT_IS_DESTROYED, raw.CUDA_ERROR_INVALID_CONTEXT)


class ContextState:
    def __init__(self, device: Device, handle: int, context_id: int) -> None:
        self.cu = device._cu
        self.device = device
        self.handle = handle
        self.id = context_id
        self.process = os.getpid()
        self.fate = ""
        # A driver that follows the program, as debug mode's does, can say where that is now.
        self.locate: Callable[[], object] | None = getattr(self.cu.driver, "locate", None)

        self.registry = Registry()
        self.resident: dict[str, Owner[Resource]] = {}
        self.detached: set[Resource] = set()
        self.children: set[weakref.ref[Resource]] = set()
        self.unreleased: dict[int, Release] = {}
        self.garbage: list[Release] = []
        self.buffer_kinds: dict[object, object] = {}

        self._claims = 0
        self._give_back: Callable[[], None] | None = None
        # Every call but a prepared launch checks the id, so that call is kept ready.
        self.get_id = self.cu._bare("cuCtxGetId")
        self.id_now = c_ulonglong()
        self.id_arguments = c_void_p.from_param(handle), byref(self.id_now)

        # One stream for every Context here, so that their launches on shared buffers are ordered.
        stream = raw.CUstream()
        with self.active() as cu:
            cu.cuStreamCreate(stream, raw.CU_STREAM_DEFAULT)
        self.stream: int = stream.value or 0
        self.streams = {self.stream}
        self.streams_lock = threading.RLock()

    @property
    def state(self) -> ContextState:
        return self

    @classmethod
    def claim(cls, device: Device, handle: int, give_back: Callable[[], None] | None) -> ContextState:
        """The state of a driver context. `give_back` undoes the caller's retain or create, if any."""
        try:
            context_id = c_ulonglong()
            device._cu.cuCtxGetId(handle, context_id)
            key = device._cu, context_id.value
            with _claiming:
                if key not in STATES:
                    for stale in [s for s in STATES.values() if (s.cu, s.handle) == (device._cu, handle)]:
                        stale._lose()
                    STATES[key] = cls(device, handle, context_id.value)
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
            self.destroy_stream(self.stream)
        finally:
            if self._give_back and not self.fate:
                self._give_back()

    def destroy_stream(self, handle: int) -> None:
        with self.streams_lock:
            self.streams.discard(handle)
        self.call(self.cu.cuStreamDestroy, handle)

    def active(self, *resources: Resource) -> Activation:
        return Activation(self, resources)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        with self.active():
            function(*arguments)

    def is_alive(self) -> bool:
        """False once another library has reset or destroyed the context."""
        if not self.fate:
            status = self.get_id(*self.id_arguments)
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
            state.verify(*self._resources[:1])
            state.cu.cuCtxPushCurrent(state.handle)
        except BaseException:
            del self._leases  # or the traceback would keep them
            raise
        return state.cu

    def __exit__(self, *_details: object) -> None:
        self._state.cu.unchecked.cuCtxPopCurrent(raw.CUcontext())
        del self._leases
