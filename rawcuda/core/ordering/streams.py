"""The kinds of stream that work can go to, and how a `stream=` argument picks one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from ctypes import byref, c_void_p
from typing import Any, TypeAlias

from rawcuda import raw
from rawcuda.core.adapters import Adapter, adapter_for
from rawcuda.core.adapters.handles import stream_handle
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.fast_calls import as_param
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.capture import capture_of_this_thread
from rawcuda.errors import ArgumentError
from rawcuda.text import describe

# This is a `Stream`, another library's stream, "current", or None for the context's own stream.
StreamLike: TypeAlias = Any

CURRENT = "current"


class StreamTarget:
    """A stream that work can be queued on. Its subclass decides how rawcuda later waits for that work."""

    handle: int
    owner: object = None  # This is another library's object for the stream.
    # The launch stubs hold this during a launch. If it is None, they leave the launch to the general path.
    keepalive: object = None
    green_context = 0  # For a stream on part of the device, this is the `CUcontext` of its green context.

    def destination(self, state: ContextState) -> int:
        """Return the handle of the stream that gets this thread's work now."""
        return self.handle

    def track(self, state: ContextState, held: list[object]) -> None:
        """Have synchronous calls wait for the work that was just queued, and keep `held` until it is done."""
        state.streams.mark_busy(self.handle)
        if held:
            state.streams.in_flight.add(self.handle, held)


class OwnStream(StreamTarget):
    """The context's own stream, which lives as long as the context does.

    Get it with `state.part(OwnStream)`.
    """

    keepalive = True

    def __init__(self, state: ContextState) -> None:
        self.handle, self.param = state.streams.own, state.streams.own_param

    def destination(self, state: ContextState) -> int:
        capture = capture_of_this_thread(state)
        return capture.stream if capture else self.handle


class TrackedStream(Resource, StreamTarget):  # type: ignore[misc]
    """A stream that rawcuda made or has wrapped. It is valid until it is closed, so it can be polled."""

    def __init__(
        self, context: Resource, handle: int, release: Callable[[], None], owner: object = None
    ) -> None:
        self.handle, self.param, self.owner = handle, as_param(handle), owner
        super().__init__(context, "a stream", release, needs=owner)


class BorrowedStream(StreamTarget):
    """Another library's stream, lent for one call.

    It may be destroyed afterwards, so an event tracks the work.
    """

    def __init__(self, handle: int, owner: object) -> None:
        self.handle, self.owner = handle, owner

    def track(self, state: ContextState, held: list[object]) -> None:
        state.streams.in_flight.add(self.handle, held)


class LibraryStream(StreamTarget):
    """The current stream of the library that owns a call's arrays, for `stream="current"`."""

    def __init__(self, adapter: Adapter, handle: int) -> None:
        self.adapter, self.handle = adapter, handle or raw.CU_STREAM_LEGACY

    def track(self, state: ContextState, held: list[object]) -> None:
        streams = state.streams
        if self.handle == raw.CU_STREAM_LEGACY:
            streams.mark_busy(self.handle)
        elif self.handle not in streams.busy and self.handle != raw.CU_STREAM_PER_THREAD:
            owner = self.adapter.owner_of_current_stream(state.device.ordinal)
            if owner is not None:
                streams.mark_busy(self.handle, owner)
        # A stream that nothing keeps valid cannot be polled later, so it gets an event after all.
        if held or self.handle not in streams.busy:
            streams.in_flight.add(self.handle, held)


class StreamObject:
    """The base of the public `Stream`, which is defined in a higher layer."""

    __slots__ = ()

    def _target_for(self, user: Resource) -> StreamTarget:
        """Return this stream as a target. Raises ArgumentError if `user` belongs to another context."""
        raise NotImplementedError


def destroy_stream(state: ContextState, handle: int) -> None:
    state.streams.forget(handle)
    state.call(state.cu.cuStreamDestroy, handle)


def is_current(stream: StreamLike) -> bool:
    return type(stream) is str and stream == CURRENT


def resolve_stream(user: Resource, stream: StreamLike, arguments: Iterable[object] = ()) -> StreamTarget:
    """Return the target that a `stream=` argument names.

    `arguments` are those that decide what "current" means.
    """
    if stream is None:
        return user.state.part(OwnStream)
    if isinstance(stream, StreamObject):
        return stream._target_for(user)
    if is_current(stream):
        return _current_stream_of(user.state, arguments) or user.state.part(OwnStream)
    return BorrowedStream(checked_handle(user, stream), stream)


def checked_handle(user: Resource, stream: StreamLike, *, may_be_int: bool = False) -> int:
    """Return the handle of another library's stream.

    Raises ArgumentError unless it is a stream of this context.
    """
    handle = stream if may_be_int and type(stream) is int else stream_handle(stream)
    if handle is None:
        raise ArgumentError(
            """stream is a Stream, another library's stream, "current", or None for the context's own; got """
            + (f"{stream!r:.60}" if isinstance(stream, str) else describe(stream))
            + "; ctx.wrap_stream takes a bare handle" * isinstance(stream, int)
        )
    if handle == raw.CU_STREAM_PER_THREAD:
        raise ArgumentError(
            "the per-thread default stream is another stream in each thread; use an explicit one"
        )
    if handle in (0, raw.CU_STREAM_LEGACY):
        return int(raw.CU_STREAM_LEGACY)
    if not 0 < handle < 2**64:
        raise ArgumentError(f"a stream's handle is from 0 to 2**64 - 1, got {describe(handle)}")
    state, context = user.state, c_void_p()
    state.require_alive(user)
    if state.calls.get_stream_context(as_param(handle), byref(context)):
        with user.activated() as cu:
            cu.cuStreamGetCtx(handle, context := raw.CUcontext())
    if context.value != state.handle and state.is_primary and state.cu.supports("cuGreenCtxStreamCreate"):
        # For a stream of a green context, this gives the primary context that the green one is a part of.
        state.cu.unchecked.cuStreamGetCtx_v2(handle, context := raw.CUcontext(), raw.CUgreenCtx())
    if context.value != state.handle:
        raise ArgumentError(f"stream {handle:#x} belongs to another context than {user.label}")
    return handle


def _current_stream_of(state: ContextState, arguments: Iterable[object]) -> LibraryStream | None:
    """Return the current stream of the libraries whose arrays are among the arguments, if there are any."""
    found = None
    for adapter in dict.fromkeys(map(adapter_for, arguments)):
        if adapter is None:
            continue
        try:
            stream = LibraryStream(adapter, adapter.current_stream(state.device.ordinal))
        except (AssertionError, RuntimeError):  # The library has no CUDA, so its array will be refused.
            continue
        if found and found.handle != stream.handle:
            raise ArgumentError(
                f'stream="current" is ambiguous: {found.adapter.name}\'s current stream '
                f"is {found.handle:#x}, and "
                f"{adapter.name}'s is {stream.handle:#x}; make one stream current in both, or name a stream"
            )
        found = found or stream
    return found
