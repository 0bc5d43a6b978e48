"""The live address ranges of one driver context."""

from __future__ import annotations

import bisect
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from rawcuda.core.allocation import Allocation

Reference: TypeAlias = Callable[[], "Allocation | None"]


class Registry:
    """It keeps nothing alive.

    Owned ranges never overlap, and stay listed until they are freed. The others (module globals,
    wrapped and borrowed memory) may overlap anything, and are searched one by one.
    """

    def __init__(self) -> None:
        self.owned_bytes = 0
        self._lock = threading.RLock()
        self._starts: list[int] = []
        self._owned: dict[int, tuple[Reference, int]] = {}
        self._others: set[weakref.ref[Allocation]] = set()

    def add_owned(self, address: int, nbytes: int, allocation: Reference) -> None:
        with self._lock:
            self._owned[address] = allocation, nbytes
            self.owned_bytes += nbytes
            bisect.insort(self._starts, address)

    def remove_owned(self, address: int) -> None:
        with self._lock:
            if address in self._owned:
                del self._starts[bisect.bisect_left(self._starts, address)]
                self.owned_bytes -= self._owned.pop(address)[1]

    def owns(self, address: int) -> bool:
        return address in self._owned

    def add_other(self, allocation: Allocation) -> None:
        self._others.add(weakref.ref(allocation, self._others.discard))

    def find(self, address: int) -> Allocation | None:
        """The live allocation that contains an address: the owned one, or else the smallest."""
        with self._lock:
            index = bisect.bisect(self._starts, address)
            owned = self._owned[self._starts[index - 1]][0]() if index else None
        if owned and not owned.fate and owned.contains(address):
            return owned
        found = [other for other in self.others() if other.contains(address)]
        return min(found, key=lambda other: other.nbytes, default=None)

    def owned(self) -> list[Allocation]:
        with self._lock:
            return _live([self._owned[start][0] for start in self._starts])

    def others(self) -> list[Allocation]:
        return _live(self._others.copy())


def _live(references: Iterable[Reference]) -> list[Allocation]:
    return [allocation for reference in references if (allocation := reference()) and not allocation.fate]
