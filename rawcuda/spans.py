"""Named ranges of addresses, and the words for where an access lies among them.

The CPU driver, debug mode and `explain` all speak through this, so their reports read alike.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from rawcuda.errors import counted

# An address below this is taken for an offset from a null pointer.
NEAR_NULL = 1 << 20
BEYOND_ANY_MEMORY = 1 << 57


@dataclass(eq=False)
class Span:
    start: int
    nbytes: int
    label: str

    @property
    def end(self) -> int:
        return self.start + self.nbytes

    def holds(self, address: int, nbytes: int = 1) -> bool:
        return self.start <= address and address + nbytes <= self.end

    def distance_to(self, address: int) -> int:
        return max(self.start - address, address - self.end, 0)

    def relation_to(self, address: int, nbytes: int = 1) -> str:
        """Where a range is, such as "is 4 bytes past the end of an allocation (16 bytes at 0x1000)"."""
        if self.holds(address, nbytes):
            return f"is {counted(address - self.start, 'byte')} into {self}"
        if address < self.start:
            return f"is {counted(self.start - address, 'byte')} before the start of {self}"
        if address < self.end:
            return f"runs {counted(address + nbytes - self.end, 'byte')} over the end of {self}"
        return f"is {counted(address - self.end, 'byte')} past the end of {self}"

    def __str__(self) -> str:
        return f"{self.label} ({counted(self.nbytes, 'byte')} at {self.start:#x})"


AnySpan = TypeVar("AnySpan", bound=Span)


class SpanTable(Generic[AnySpan]):
    """Spans that do not overlap, by address."""

    def __init__(self, spans: Iterable[AnySpan] = ()) -> None:
        self.spans = sorted(spans, key=lambda span: span.start)
        self._starts = [span.start for span in self.spans]

    def add(self, span: AnySpan) -> AnySpan:
        place = bisect.bisect(self._starts, span.start)
        self._starts.insert(place, span.start)
        self.spans.insert(place, span)
        return span

    def remove(self, span: AnySpan) -> None:
        place = bisect.bisect_left(self._starts, span.start)
        del self._starts[place], self.spans[place]

    def find(self, address: int, nbytes: int = 1) -> AnySpan | None:
        """The span that holds all of a range."""
        place = bisect.bisect(self._starts, address)
        return self.spans[place - 1] if place and address + nbytes <= self.spans[place - 1].end else None

    def overlapping(self, address: int, nbytes: int) -> list[AnySpan]:
        first = max(bisect.bisect(self._starts, address) - 1, 0)
        candidates = self.spans[first : bisect.bisect_left(self._starts, address + nbytes)]
        return [span for span in candidates if span.end > address]


def nearest(spans: Iterable[AnySpan], address: int) -> AnySpan | None:
    return min(spans, key=lambda span: (span.distance_to(address), not span.holds(address)), default=None)


def thread_of(kernel: str, block: Iterable[int], thread: Iterable[int]) -> str:
    return f"kernel {kernel}, block {tuple(block)}, thread {tuple(thread)}"
