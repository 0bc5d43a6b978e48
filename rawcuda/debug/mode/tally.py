"""Counts the launches of this process that were checked, and those that were not and why."""

from __future__ import annotations

import os
import threading
from collections import Counter
from typing import Any


class Tally:
    """The counts behind the summary at exit. `notes` are sentences about what could not even be counted."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self.checked = self.mistakes = 0
        self.unchecked = Counter[tuple[str, str]]()  # The key is a reason, and the kernel's symbol.

    def add_launch(self, symbol: str, reason: str = "") -> None:
        """Count a launch. A `reason` means that it was not checked, and completes "because ..."."""
        with self._lock:
            if reason:
                self.unchecked[reason, symbol] += 1
            else:
                self.checked += 1

    def add_mistake(self) -> None:
        with self._lock:
            self.mistakes += 1

    def to_plain(self) -> list[Any]:
        """Return the counts as plain values, which another process can `merge`."""
        with self._lock:
            return [self.checked, self.mistakes, dict(self.unchecked), dict(self.notes)]

    def merge(self, plain: list[Any]) -> None:
        checked, mistakes, unchecked, notes = plain
        with self._lock:
            self.checked, self.mistakes = self.checked + checked, self.mistakes + mistakes
            self.unchecked.update(unchecked)
            self.notes.update(notes)


TALLY = Tally()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TALLY.reset)
