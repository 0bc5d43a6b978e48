"""Ranges of addresses: indexes of them, and phrases for where an access lies among them.

The core, the CPU driver, debug mode and `explain` all use this module, so their reports read alike.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from rawcuda.text import counted

# An address below this is taken for an offset from a null pointer.
NEAR_NULL = 1 << 20
BEYOND_ANY_MEMORY = 1 << 57


@dataclass(eq=False)
class Span:
    """A range of addresses, with the name that reports give it."""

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
        """Say where a range is, as in "is 4 bytes past the end of an allocation (16 bytes at 0x1000)"."""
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
    """The index of spans by address. `find` and `overlapping` assume that the spans do not overlap."""

    def __init__(self, spans: Iterable[AnySpan] = ()) -> None:
        self.spans = sorted(spans, key=lambda span: span.start)
        self._starts = [span.start for span in self.spans]

    def add(self, span: AnySpan) -> AnySpan:
        place = bisect.bisect(self._starts, span.start)
        # CPython can raise KeyboardInterrupt at a call. Assignments to slices keep the two lists in step.
        self._starts[place:place], self.spans[place:place] = [span.start], [span]
        return span

    def remove(self, span: AnySpan) -> None:
        place = self.spans.index(span, bisect.bisect_left(self._starts, span.start))
        del self._starts[place], self.spans[place]

    def find(self, address: int, nbytes: int = 1) -> AnySpan | None:
        """Return the span that holds all of a range, or None."""
        place = bisect.bisect(self._starts, address)
        return self.spans[place - 1] if place and address + nbytes <= self.spans[place - 1].end else None

    def starting_between(self, low: int, high: int) -> list[AnySpan]:
        """Return the spans that start at `low` or above, and below `high`."""
        return self.spans[bisect.bisect_left(self._starts, low) : bisect.bisect_left(self._starts, high)]

    def overlapping(self, address: int, nbytes: int) -> list[AnySpan]:
        first = max(bisect.bisect(self._starts, address) - 1, 0)
        candidates = self.spans[first : bisect.bisect_left(self._starts, address + nbytes)]
        return [span for span in candidates if span.end > address]


@dataclass(eq=False)
class _SameRange(Span, Generic[AnySpan]):
    """All the spans of an `OverlappingSpans` that have one start and one size, as the keys of a dict."""

    members: dict[AnySpan, None]


class OverlappingSpans(Generic[AnySpan]):
    """Spans that may overlap each other. An empty span counts as one byte long.

    There is a `SpanTable` for each power of two, which has the spans that are just smaller than that. Only
    those that start less than that far below an address can hold it, so a search looks at a few of each.
    """

    def __init__(self) -> None:
        self._tables: dict[int, SpanTable[_SameRange[AnySpan]]] = {}
        self._by_range: dict[tuple[int, int], _SameRange[AnySpan]] = {}

    def __iter__(self) -> Iterator[AnySpan]:
        return (span for key in sorted(self._by_range) for span in self._by_range[key].members)

    def add(self, span: AnySpan) -> None:
        key = span.start, span.nbytes or 1
        if key not in self._by_range:
            if (bits := key[1].bit_length()) not in self._tables:
                self._tables[bits] = SpanTable()
            self._by_range[key] = self._tables[bits].add(_SameRange(*key, "", {}))
        self._by_range[key].members[span] = None

    def discard(self, span: AnySpan) -> None:
        key = span.start, span.nbytes or 1
        if same_range := self._by_range.get(key):
            same_range.members.pop(span, None)
            if not same_range.members:
                del self._by_range[key]
                self._tables[key[1].bit_length()].remove(same_range)

    def overlapping(self, address: int, nbytes: int) -> Iterator[AnySpan]:
        """Yield the spans that share a byte with a range, smallest first."""
        for bits in sorted(self._tables):
            candidates = self._tables[bits].starting_between(address - 2**bits, address + nbytes)
            for same_range in sorted(candidates, key=lambda span: span.nbytes):
                if address < same_range.end:
                    yield from same_range.members

    def around(self, address: int, margin: int = 0) -> Iterator[AnySpan]:
        """Yield the spans that hold an address, or come within `margin` bytes of it, smallest first."""
        return self.overlapping(address - margin, 2 * margin + 1)


def nearest(spans: Iterable[AnySpan], address: int) -> AnySpan | None:
    """Return the span that holds an address, or else the closest one. Return None if there are no spans."""
    return min(spans, key=lambda span: (span.distance_to(address), not span.holds(address)), default=None)


def thread_of(kernel: str, block: Iterable[int], thread: Iterable[int]) -> str:
    """Return the words with which every report on a kernel's mistake begins."""
    return f"kernel {kernel}, block {tuple(block)}, thread {tuple(thread)}"
