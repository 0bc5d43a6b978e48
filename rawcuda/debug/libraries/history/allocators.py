"""Follows the arrays that a library's own allocator cuts from the driver's allocations."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rawcuda.debug.mode.places import Place
from rawcuda.spans import Span

MAX_EVENTS = 100_000


class AllocatorEvent(NamedTuple):
    """An allocator handed out the memory of an array, or took it back."""

    start: int
    nbytes: int
    is_free: bool
    place: Place | None


class Allocator(NamedTuple):
    """One library's allocator.

    `events_at` returns its events that cover an address, the oldest first. `start` is called once, on the
    relay's thread, after the library's first allocation from the driver.
    """

    events_at: Callable[[int], Iterable[AllocatorEvent]]
    start: Callable[[], None] | None = None


@dataclass(eq=False)
class ArrayRecord(Span):
    """The memory of one array. `history` is a phrase such as "allocated at a.py:3 and freed at a.py:7"."""

    history: str
    is_freed: bool


def last_array(allocator: Allocator, library: str, address: int) -> ArrayRecord | None:
    """Return the array that has an address, or that had it last. Return None if no event covers it."""
    events = list(allocator.events_at(address))
    if not events:
        return None
    life = events[-2:]
    if [(event.start, event.is_free) for event in life] != [(life[-1].start, False), (life[-1].start, True)]:
        life = life[-1:]  # The array is live, or its allocation is too old to be among the events.
    history = " and ".join(
        f"{'freed' if event.is_free else 'allocated'} at {event.place or 'an unknown line'}" for event in life
    )
    return ArrayRecord(life[0].start, life[0].nbytes, f"an array of {library}'s", history, life[-1].is_free)
