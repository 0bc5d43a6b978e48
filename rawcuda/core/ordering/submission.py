"""The scope in which work is queued on a stream."""

from __future__ import annotations

from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.capture import Capture, capture_of_this_thread
from rawcuda.core.ordering.streams import OwnStream, StreamTarget, TrackedStream
from rawcuda.errors import ArgumentError, CudaError

# Queuing work lets go of what is done on this many streams, so its cost does not grow with their number.
_MAX_REAPED_STREAMS = 8


class Submission:
    """A scope for queuing work on `stream`, in which the context is current and some resources stay alive.

    Whatever is added to `held` stays alive until the work is done. If the work goes into one of rawcuda's
    graphs, that graph keeps both `held` and `resources` alive.
    """

    __slots__ = ("_activation", "capture", "held", "is_captured", "resources", "state", "stream", "target")

    def __init__(self, target: StreamTarget, *resources: Resource) -> None:
        self.state = state = resources[0].state
        self.target, self.stream = target, target.destination(state)
        self.held: list[object] = []
        self.resources = list(resources)
        self._activation = state.activated(*resources, *[target] if isinstance(target, TrackedStream) else ())

    def __enter__(self) -> Submission:
        state, streams = self.state, self.state.streams
        self._activation.__enter__()
        try:
            # Only other code that has its handle can capture the context's own stream.
            is_private = self.stream == streams.own and self.stream not in streams.shared
            self.is_captured = not is_private and state.calls.is_capturing(self.stream)
            self.capture: Capture | None = capture_of_this_thread(state) if self.is_captured else None
        except BaseException:
            self._activation.__exit__()
            raise
        return self

    @property
    def is_on_own_stream(self) -> bool:
        """Whether the work goes to the context's own stream, which is ordered with the default stream."""
        return isinstance(self.target, OwnStream) and not self.is_captured

    def use(self, resource: Resource) -> None:
        """Keep one more resource alive for the rest of the scope, and in any graph that captures it."""
        self._activation.hold(resource)
        self.resources.append(resource)

    def refuse_in_foreign_capture(self, what: str) -> None:
        """Refuse to put work that needs something kept alive into another library's graph."""
        if self.is_captured and not self.capture:
            raise ArgumentError(f"another library's graph keeps nothing alive, so it cannot take {what}")

    def __exit__(self, error_type: type[BaseException] | None, *_details: object) -> None:
        try:
            if self.capture and not error_type:
                self.capture.keep(self.resources, self.held)
            elif not self.is_captured:
                # This happens after an error too, because part of the work may have been queued.
                if (in_flight := self.state.streams.in_flight).pending:
                    in_flight.reap(_MAX_REAPED_STREAMS)
                self.target.track(self.state, self.held)
        except CudaError:
            if not error_type:
                raise
        finally:
            self._activation.__exit__()
