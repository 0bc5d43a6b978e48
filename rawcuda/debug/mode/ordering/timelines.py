"""The order of work on streams, kept as vector clocks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from rawcuda import raw
from rawcuda.debug.mode.places import Place

# A clock says how many operations of each stream come before some point. It leaves out finished operations.
Clock: TypeAlias = "dict[Timeline, int]"


@dataclass(eq=False)
class Timeline:
    """One stream. Its operations are numbered from 1, and the host has waited for those up to `finished`."""

    handle: int
    made: Place | None  # This is None for a default stream.
    context_id: int | None  # This is None for a stream of a green context.
    is_blocking: bool  # It is ordered with its context's default stream.
    queued: int = 0
    finished: int = 0
    clock: Clock = field(default_factory=dict)  # This is what the stream's next operation comes after.


class Timelines:
    """The streams that were created in debug mode's sight, each context's default stream, and the events.

    Another library can order its own streams in ways that debug mode does not see. So they all count as the
    default stream, which can hide a race but never invents one.
    """

    def __init__(self) -> None:
        self.streams: dict[int, Timeline] = {}
        self.events: dict[int, Clock] = {}
        self.active: set[Timeline] = set()  # The clocks of these may not be empty.
        self._defaults: dict[int, Timeline] = {}

    def default_stream(self, context_id: int) -> Timeline:
        if context_id not in self._defaults:
            self._defaults[context_id] = Timeline(raw.CU_STREAM_LEGACY, None, context_id, is_blocking=False)
        return self._defaults[context_id]

    def is_foreign(self, stream: int) -> bool:
        return stream not in self.streams and stream not in (0, raw.CU_STREAM_LEGACY)

    def now(self, timeline: Timeline) -> Clock:
        """Return the clock of the end of a stream, with the order that the default stream adds."""
        default = self._defaults.get(timeline.context_id or 0)
        if timeline is default:
            others = [
                other
                for other in self.active
                if other.is_blocking and other.context_id == timeline.context_id
            ]
        else:
            others = [default] if default and timeline.is_blocking else []
        self.wait(timeline, joined(other.clock for other in others))
        return timeline.clock

    def wait(self, timeline: Timeline, clock: Clock) -> None:
        """Order a stream's later work after a clock. Clocks are never changed, so they can be shared."""
        timeline.clock = joined([timeline.clock, clock])
        (self.active.add if timeline.clock else self.active.discard)(timeline)

    def advance(self, timeline: Timeline) -> Clock:
        """Add an operation to a stream, and return its clock."""
        self.now(timeline)
        timeline.queued += 1
        self.wait(timeline, {timeline: timeline.queued})
        return timeline.clock

    def everything(self, context_id: int | None = None) -> Clock:
        """Return a clock that comes after all the work of a context, or of all contexts."""
        chosen = [t for t in self.active if context_id is None or t.context_id in (context_id, None)]
        return joined(timeline.clock for timeline in chosen)

    def retire(self, timelines: Iterable[Timeline]) -> None:
        """Drop the finished operations from some streams' clocks."""
        for timeline in list(timelines):
            self.wait(timeline, {})


def joined(clocks: Iterable[Clock]) -> Clock:
    """Return the earliest clock that comes after all the given ones."""
    result: Clock = {}
    for clock in clocks:
        for timeline, count in clock.items():
            if count > result.get(timeline, timeline.finished):
                result[timeline] = count
    return result
