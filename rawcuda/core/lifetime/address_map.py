"""Finds the live allocation of a context that contains an address."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

from rawcuda.spans import OverlappingSpans, Span


class _Memory(Protocol):
    closed_reason: str

    def contains(self, address: int) -> bool: ...


_Allocation = TypeVar("_Allocation", bound=_Memory)


class AddressRange(Span, Generic[_Allocation]):
    """An entry of the map.

    `allocation` is a weak reference, and `is_owned` says that rawcuda frees the memory.
    """

    def __init__(
        self, start: int, nbytes: int, allocation: Callable[[], _Allocation | None], is_owned: bool
    ) -> None:
        self.start, self.nbytes, self.label = start, nbytes, ""
        self.allocation, self.is_owned = allocation, is_owned


class AddressMap(Generic[_Allocation]):
    """The address ranges of one driver context. It keeps nothing alive.

    A range stays in the map until its memory is released. Owned ranges never overlap each other. The rest,
    such as module globals and wrapped memory, can overlap anything. `listener` is told when one of those is
    added (True) or removed (False).
    """

    def __init__(self, listener: Callable[[AddressRange[_Allocation], bool], None] | None = None) -> None:
        self._listener = listener
        self.owned_bytes = 0
        self._lock = threading.RLock()
        self._ranges = OverlappingSpans[AddressRange[_Allocation]]()
        self._owned: dict[int, AddressRange[_Allocation]] = {}

    def add(self, entry: AddressRange[_Allocation]) -> None:
        with self._lock:
            self._ranges.add(entry)
            if entry.is_owned:
                self._owned[entry.start] = entry
                self.owned_bytes += entry.nbytes
            elif self._listener:
                self._listener(entry, True)

    def discard(self, entry: AddressRange[_Allocation]) -> None:
        with self._lock:
            self._ranges.discard(entry)
            if self._owned.get(entry.start) is entry:
                del self._owned[entry.start]
                self.owned_bytes -= entry.nbytes
            elif self._listener and not entry.is_owned:
                self._listener(entry, False)

    def replace(self, old: AddressRange[_Allocation], new: AddressRange[_Allocation]) -> None:
        """Put one range in the place of another, so that no other thread finds a gap in between."""
        with self._lock:
            self._ranges.add(new)  # This comes first, so that Ctrl-C leaves no gap either.
            self.discard(old)
            self.add(new)

    def owns(self, address: int) -> bool:
        """Return whether an owned range starts at an address, even if it is closed and waits to be freed."""
        return address in self._owned

    def find(self, address: int) -> _Allocation | None:
        """Return the live allocation at an address: the owned one if there is one, or else the smallest."""
        smallest = None
        with self._lock:
            for entry in self._ranges.around(address):
                if entry.is_owned or smallest is None:
                    allocation = entry.allocation()
                    # A pooled block can be larger than the allocation that it serves.
                    if allocation and not allocation.closed_reason and allocation.contains(address):
                        if entry.is_owned:
                            return allocation
                        smallest = allocation
        return smallest

    def near(self, address: int, margin: int) -> list[_Allocation]:
        """Return the live allocations whose ranges come within `margin` bytes of an address."""
        with self._lock:
            return _live(self._ranges.around(address, margin))

    def all(self) -> list[_Allocation]:
        """Return every live allocation in order of address, with the owned ones first."""
        with self._lock:
            return _live(sorted(self._ranges, key=lambda entry: not entry.is_owned))


def _live(entries: Iterable[AddressRange[_Allocation]]) -> list[_Allocation]:
    return [found for entry in entries if (found := entry.allocation()) and not found.closed_reason]
