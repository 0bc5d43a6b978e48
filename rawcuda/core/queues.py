"""Where work goes: to the context's own stream, another of ours, another library's, or a capture."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from rawcuda import raw
from rawcuda.core.lifetime import Resource
from rawcuda.core.state import ContextState
from rawcuda.core.values import kind_of
from rawcuda.core.waiting import is_capturing
from rawcuda.errors import ArgumentError, CudaError

if TYPE_CHECKING:
    from rawcuda.core.graph import Recording

# A `Stream`, an object with `__cuda_stream__`, cuda-python's `CUstream`, or None for the context's own.
StreamLike: TypeAlias = Any


class Queue(Resource):
    """A stream that our synchronous calls wait for.

    A launch holds its `ticket`. That is None when it is closed, and during a capture, so that launches take
    the slow path and the fast one needs no test for captures.
    """

    def __init__(
        self, context: Resource, stream: int, destroy: Callable[[], None] | None, owner: object = None
    ) -> None:
        state = context.state
        self.stream = stream
        self.ticket: object = None
        untrack = state.track(stream)

        def release() -> None:
            untrack()
            if destroy:
                destroy()

        super().__init__(context, "a stream", release, needs=owner)
        with state.capture_lock:
            state.queues.add(self)
            self.reissue_ticket()

    def reissue_ticket(self) -> None:
        while self.ticket is not (ticket := None if self.state.captures else self.lease):
            self.ticket = ticket

    def invalidate(self, fate: str = "") -> None:
        super().invalidate(fate)
        self.reissue_ticket()


class Guest:
    """A stream that is lent for one call, and is never asked about afterwards."""

    ticket = None

    def __init__(self, stream: int, owner: object) -> None:
        self.stream, self._owner = stream, owner


AnyQueue: TypeAlias = ContextState | Queue | Guest


def queue_for(user: Resource, stream: StreamLike) -> AnyQueue:
    """The context's state stands for its own stream."""
    state = user.state
    if stream is None:
        return state
    if queue := getattr(stream, "_queue", None):
        if stream._resource.state is not state:
            stream._hold()
            raise ArgumentError(f"{stream!r} belongs to another context than {user.label}")
        found: AnyQueue = queue
        return found
    return Guest(foreign_stream(user, stream), stream)


def is_stream(value: object) -> bool:
    return hasattr(value, "__cuda_stream__") or type(value).__name__ in ("CUstream", "cudaStream_t")


def foreign_stream(user: Resource, stream: StreamLike, *, may_be_number: bool = False) -> int:
    """Its handle, if it is a stream of this context."""
    if protocol := getattr(stream, "__cuda_stream__", None):
        version, handle = protocol() if callable(protocol) else protocol
        if version != 0:
            raise ArgumentError(
                f"{kind_of(stream)} speaks version {version} of __cuda_stream__, and we speak 0"
            )
    elif is_stream(stream) or (may_be_number and type(stream) is int):
        handle = int(stream)
    else:
        raise ArgumentError(
            "stream is a Stream, another library's stream, or None for the context's own; got "
            f"{kind_of(stream)}" + "; ctx.wrap_stream takes a bare handle" * isinstance(stream, int)
        )
    handle = operator.index(handle) or raw.CU_STREAM_LEGACY
    if handle == raw.CU_STREAM_PER_THREAD:
        raise ArgumentError(
            "the per-thread default stream is another stream in each thread; use an explicit one"
        )
    with user.use() as cu:
        cu.cuStreamGetCtx(handle, context := raw.CUcontext())
    if context.value != user.state.handle:
        raise ArgumentError(f"stream {handle:#x} belongs to another context than {user.label}")
    return int(handle)


def destination(state: ContextState, queue: AnyQueue) -> int:
    """While this thread captures, the capture stands in for the context's own stream."""
    recording = state.captures.get(threading.get_ident()) if queue is state else None
    return (recording or queue).stream


class Submission:
    """A scope for queuing work on `stream`, in which the context is current and some resources stay alive.

    What is added to `held` is kept until the work is done. A capture keeps both that and the resources.
    """

    def __init__(self, queue: AnyQueue, *resources: Resource) -> None:
        self.state = state = resources[0].state
        self.stream = destination(state, queue)
        self.held: list[object] = []
        self.resources = list(resources)
        self._is_guest, self._is_own = isinstance(queue, Guest), queue is state
        self._activation = state.active(*resources, *[queue] if isinstance(queue, Queue) else ())

    def __enter__(self) -> Submission:
        state = self.state
        self._activation.__enter__()
        try:
            may_be_captured = bool(state.captures) or not self._is_own
            self.is_captured = may_be_captured and is_capturing(state.cu, self.stream)
        except BaseException:
            self._activation.__exit__()
            raise
        self.recording: Recording | None = (
            state.captures.get(threading.get_ident()) if self.is_captured else None
        )
        return self

    def refuse_in_their_graph(self, what: str) -> None:
        """For work that needs something which only we could keep alive."""
        if self.is_captured and not self.recording:
            raise ArgumentError(f"another library's graph keeps nothing alive, so it cannot take {what}")

    def __exit__(self, error_type: type[BaseException] | None, *_details: object) -> None:
        try:
            if self.recording and not error_type:
                self.recording.keep(self.resources, self.held)
            elif not self.is_captured and (self.held or self._is_guest):
                # After an error too, since part of the work may be queued.
                self.state.in_flight.reap()
                self.state.in_flight.add(self.stream, self.held)
        except CudaError:
            if not error_type:
                raise
        finally:
            self._activation.__exit__()
