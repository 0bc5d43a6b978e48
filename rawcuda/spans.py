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
    """An index of spans that do not overlap."""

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
        """Return the span that holds all of a range, or None."""
        place = bisect.bisect(self._starts, address)
        return self.spans[place - 1] if place and address + nbytes <= self.spans[place - 1].end else None

    def overlapping(self, address: int, nbytes: int) -> list[AnySpan]:
        first = max(bisect.bisect(self._starts, address) - 1, 0)
        candidates = self.spans[first : bisect.bisect_left(self._starts, address + nbytes)]
        return [span for span in candidates if span.end > address]


class OverlappingSpans(Generic[AnySpan]):
    """An index of spans that may overlap each other. An empty span counts as one byte long.

    Spans are grouped by the power of two above their size. Within a group, only those that start less than
    that far below an address can hold it, so a search looks at a few spans of each group.
    """

    def __init__(self) -> None:
        self._groups: dict[int, list[tuple[int, int]]] = {}
        self._by_range: dict[tuple[int, int], dict[AnySpan, None]] = {}

    def __iter__(self) -> Iterator[AnySpan]:
        return (span for key in sorted(self._by_range) for span in self._by_range[key])

    def add(self, span: AnySpan) -> None:
        key = span.start, span.nbytes or 1
        if key not in self._by_range:
            self._by_range[key] = {}
            bisect.insort(self._groups.setdefault(key[1].bit_length(), []), key)
        self._by_range[key][span] = None

    def discard(self, span: AnySpan) -> None:
        key = span.start, span.nbytes or 1
        same_range = self._by_range.get(key, {})
        same_range.pop(span, None)
        if not same_range:
            group = self._groups.get(key[1].bit_length(), [])
            place = bisect.bisect_left(group, key)
            if group[place : place + 1] == [key]:
                del group[place]
            self._by_range.pop(key, None)

    def around(self, address: int, margin: int = 0) -> Iterator[AnySpan]:
        """Yield the spans that hold an address, or come within `margin` bytes of it, smallest first."""
        for bits in sorted(self._groups):
            group = self._groups[bits]
            first, last = (
                bisect.bisect(group, (at,)) for at in (address - margin - 2**bits, address + margin + 1)
            )
            for start, nbytes in sorted(group[first:last], key=lambda key: key[1]):
                if address - margin < start + nbytes:
                    yield from self._by_range[start, nbytes]


def nearest(spans: Iterable[AnySpan], address: int) -> AnySpan | None:
    return min(spans, key=lambda span: (span.distance_to(address), not span.holds(address)), default=None)


def thread_of(kernel: str, block: Iterable[int], thread: Iterable[int]) -> str:
    return f"kernel {kernel}, block {tuple(block)}, thread {tuple(thread)}"
