"""What all `Context` objects on one driver context share."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from ctypes import byref, c_ulonglong
from functools import cache, partial
from typing import Any, Protocol, TypeVar

from rawcuda import raw
from rawcuda.core.device import Device, api_of, attribute_of
from rawcuda.core.lifetime.address_map import AddressMap
from rawcuda.core.lifetime.barrier import ContextBarrier
from rawcuda.core.lifetime.fast_calls import CALLBACK_THREADS, FastCalls, as_param
from rawcuda.core.lifetime.lease import Lease, Release
from rawcuda.core.lifetime.stream_set import StreamSet
from rawcuda.errors import ClosedError
from rawcuda.raw.calls import error_for, refusal

_Part = TypeVar("_Part")

# The key has the context's id and not its handle, because a reset gives the same handle to a new context.
STATES: dict[tuple[raw.Api, int], ContextState] = {}
_states_lock = threading.RLock()

_GONE = (raw.CUDA_SUCCESS, raw.CUDA_ERROR_CONTEXT_IS_DESTROYED, raw.CUDA_ERROR_INVALID_CONTEXT)


class Child(Protocol):
    """What the state needs to know about a `Resource`."""

    @property
    def label(self) -> str: ...

    def acquire_lease(self) -> Lease: ...

    def invalidate(self, reason: str = "") -> None: ...


class MemoryHoarder(Protocol):
    """Something that may hold memory which nobody needs, such as a pool."""

    def release_excess(self) -> None:
        """Let go of what should not be kept any longer. This is called when the context is synchronized."""

    def release_unused(self) -> None:
        """Let go of as much as possible. This is called when an allocation has failed."""


class ContextState:
    """The one state of a driver context. Get it from `retain`, and give it back with `release`."""

    def __init__(self, device: Device, handle: int, context_id: int, is_primary: bool) -> None:
        self.cu = api_of(device)
        self.device, self.handle, self.id, self.is_primary = device, handle, context_id, is_primary
        self.process = os.getpid()
        self.closed_reason = ""
        self.capabilities = self.cu.capabilities
        self.calls = FastCalls(self.cu)
        self.device_attribute: Callable[[int], int] = cache(partial(attribute_of, device))

        self.addresses = AddressMap[Any](self.capabilities.note_external_range)
        self.resident: dict[str, Any] = {}
        self.detached: set[object] = set()
        self.children: set[weakref.ref[Any]] = set()
        self.hoarders = weakref.WeakSet[MemoryHoarder]()
        self.unreleased: dict[int, Release] = {}  # This keeps each Release, and so its callback, alive.
        self.garbage: list[Release] = []  # These releases have lost their leases, and are ready to run.
        self.postponed: list[Release] = []  # These are garbage too, which a call that must not wait has left.
        self.barrier = ContextBarrier(self.cu)
        self.on_close: list[Callable[[], None]] = [self.barrier.close]

        self.handle_param, self.current_id = as_param(handle), c_ulonglong()
        self.get_id_arguments = self.handle_param, byref(self.current_id)
        self._parts: dict[object, Any] = {}
        self._retains = 0
        self._release_context: Callable[[], None] | None = None
        with self.activated() as cu:
            self.streams = StreamSet(cu, self.calls)

    @classmethod
    def retain(
        cls, device: Device, handle: int, release_context: Callable[[], None] | None, is_primary: bool
    ) -> ContextState:
        """Return the state of a driver context, making it if need be.

        `release_context` undoes the caller's cuDevicePrimaryCtxRetain or cuCtxCreate. The state calls it.
        """
        cu = api_of(device)
        try:
            cu.cuCtxGetId(handle, context_id := c_ulonglong())
            with _states_lock:
                if (key := (cu, context_id.value)) not in STATES:
                    for stale in [s for s in STATES.values() if (s.cu, s.handle) == (cu, handle)]:
                        stale._mark_lost()
                    STATES[key] = cls(device, handle, context_id.value, is_primary)
                state = STATES[key]
                state._retains += 1
                if state._release_context is None:
                    state._release_context, release_context = release_context, None
                return state
        finally:
            # Either this call failed, or the state already has the one retain that it needs.
            if release_context:
                release_context()

    def release(self) -> None:
        """Undo one `retain`. The last call releases or destroys the driver context."""
        with _states_lock:
            self._retains -= 1
            if self._retains:
                return
            del STATES[self.cu, self.id]
        self.resident.clear()
        try:
            with self.activated():
                for close in self.on_close:
                    close()
                self.streams.close()
        finally:
            # A retain outlasts a reset, but a context that was destroyed must not be destroyed again.
            if self._release_context and (self.is_primary or not self.closed_reason):
                self._release_context()

    def part(self, make: Callable[[ContextState], _Part]) -> _Part:
        """Return this context's one `make(state)`, in which a higher layer keeps its own state."""
        if (part := self._parts.get(make)) is None:
            with _states_lock:
                part = self._parts[make] if make in self._parts else self._parts.setdefault(make, make(self))
        found: _Part = part
        return found

    def activated(self, *resources: Child, relaxed: bool = True) -> Activation:
        """Return a scope in which the context is current and the resources stay alive.

        The thread is in relaxed capture mode inside it, unless `relaxed` is false.
        """
        return Activation(self, resources, relaxed)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a driver function with the context current."""
        with self.activated():
            function(*arguments)

    def refuse_in_capture(self, what: str) -> None:
        """Raise CudaError if this thread is inside `ctx.capture()`. `what` completes "so it cannot"."""
        captures = self.streams.captures
        if captures and threading.get_ident() in captures:
            raise refusal(
                f"a capture only records work, so it cannot {what}; "
                "do that before or after the `with ctx.capture()` block",
                raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            )

    def is_alive(self) -> bool:
        """Return False once another library has reset or destroyed the context.

        Every call but a prepared launch comes through here first. So this is also where a call from a
        stream's callback raises CudaError.
        """
        if CALLBACK_THREADS and threading.get_ident() in CALLBACK_THREADS:
            raise refusal(
                "a stream's callback must not use CUDA, because its stream waits for it and both would hang; "
                "hand the work to another thread",
                raw.CUDA_ERROR_NOT_PERMITTED,
            )
        if not self.closed_reason:
            status = self.calls.get_context_id(*self.get_id_arguments)
            if not status and self.current_id.value == self.id:
                return True
            if status not in _GONE:
                raise error_for(self.cu, "cuCtxGetId", (self.handle, self.current_id), status)
            self._mark_lost()
        return False

    def require_alive(self, user: Child | None = None) -> None:
        """Raise ClosedError, in the name of `user`, if the context was reset or destroyed."""
        if not self.is_alive():
            raise ClosedError(f"{user.label if user else 'this context'} {self.closed_reason}")

    def _mark_lost(self) -> None:
        self.closed_reason = (
            "predates a reset or destruction of its driver context by other code; create it again"
        )
        for child in alive(self.children):
            child.invalidate(self.closed_reason)


def alive(references: Iterable[weakref.ref[_Part]]) -> list[_Part]:
    """Return the objects that still exist. Other threads may change `references` meanwhile."""
    return [target for reference in list(references) if (target := reference()) is not None]


class Activation:
    """A scope that holds some leases, and has the context on top of this thread's context stack."""

    __slots__ = ("_capture_mode", "_is_relaxed", "_leases", "_resources", "_state")

    def __init__(self, state: ContextState, resources: tuple[Child, ...], is_relaxed: bool) -> None:
        self._state, self._resources, self._is_relaxed = state, resources, is_relaxed

    def __enter__(self) -> raw.Api:
        state = self._state
        self._leases = [resource.acquire_lease() for resource in self._resources]
        try:
            if not state.is_alive():
                state.require_alive(*self._resources[:1])
            if status := state.calls.push_context(state.handle_param):
                raise error_for(state.cu, "cuCtxPushCurrent", (state.handle,), status)
            self._capture_mode = state.calls.relax_capture_mode() if self._is_relaxed else None
        except BaseException:
            del self._leases  # The traceback would keep them alive.
            raise
        return state.cu

    def hold(self, resource: Child) -> None:
        """Keep one more resource alive for the rest of the scope."""
        self._leases.append(resource.acquire_lease())

    def __exit__(self, *_details: object) -> None:
        calls = self._state.calls
        calls.restore_capture_mode(self._capture_mode)
        calls.pop_context(None)
        del self._leases
