"""The entries, and who holds which."""

from __future__ import annotations

import secrets
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice

from .ranges import Claims, Ranges
from .wire import Message, RefusalError, close_all

MOST_ENTRIES = 10_000


@dataclass(eq=False)
class Holder:
    """A client's holds, each by the id of the request that took it."""

    claims: Claims
    process: int = 0
    holds: dict[int, Entry] = field(default_factory=dict)
    # These are the rest of a listing in progress, and the last generation that it has sent.
    unlisted: deque[Message] = field(default_factory=deque)
    listed_through: int = 0


@dataclass(eq=False)
class Entry:
    name: str
    span: range
    mapped_bytes: int
    content: Message
    replaces: bool
    state: str = "filling"  # then "kept", and "dropped" while it is still held
    # Random, so that no other daemon has had it, and small enough for a double.
    generation: int = field(default_factory=lambda: secrets.randbits(52) + 1)
    created: float = field(default_factory=time.monotonic)
    descriptors: list[int] = field(default_factory=list)
    holders: Counter[Holder] = field(default_factory=Counter)

    def as_message(self) -> Message:
        return {
            "name": self.name,
            "generation": self.generation,
            "state": self.state,
            "address": self.span.start,
            "reserved_bytes": len(self.span),
            "mapped_bytes": self.mapped_bytes,
            "age_seconds": round(time.monotonic() - self.created, 3),
            "holders": sorted(holder.process for holder in self.holders),
            **self.content,
        }


class Store:
    def __init__(self, ranges: Ranges, quota_bytes: int | None) -> None:
        self.entries: dict[int, Entry] = {}  # all that take memory, by generation
        self.kept: dict[str, Entry] = {}
        self.total_bytes = 0
        self.quota_bytes = quota_bytes
        self._ranges = ranges

    def reserve(self, name: str, mapped_bytes: int, content: Message, replaces: bool) -> Entry:
        self._check_name_is_free(name, replaces)
        if len(self.entries) >= MOST_ENTRIES + (name in self.kept):
            raise RefusalError("limit", f"the keeper has {MOST_ENTRIES:,} entries, its limit; drop some")
        if self.quota_bytes is not None and self.total_bytes + mapped_bytes > self.quota_bytes:
            raise RefusalError(
                "limit",
                f"{name!r} needs {mapped_bytes:,} bytes, and {self.total_bytes:,} of the keeper's quota of "
                f"{self.quota_bytes:,} are in use; `rawcuda keep ls` shows by what",
            )
        entry = Entry(name, self._ranges.take(mapped_bytes), mapped_bytes, content, replaces)
        self.entries[entry.generation] = entry
        self.total_bytes += mapped_bytes
        return entry

    def publish(self, entry: Entry, descriptors: list[int]) -> None:
        """Make it visible, and take the descriptors out of the list."""
        self._check_name_is_free(entry.name, entry.replaces)
        if entry.name in self.kept:
            self.drop(self.kept[entry.name])
        entry.descriptors, descriptors[:] = descriptors[:], []
        entry.state, entry.created = "kept", time.monotonic()
        self.kept[entry.name] = entry

    def find(self, name: str, generation: int | None = None) -> Entry:
        entry = self.kept.get(name)
        if entry is None:
            names = sorted(islice(self.kept, 8))
            others = len(self.kept) - len(names)
            shown = ", ".join(map(repr, names)) + (f" and {others:,} more" if others else "")
            raise RefusalError(
                "missing", f"nothing is kept as {name!r}; the keeper has {shown or 'no entries'}"
            )
        if generation not in (None, entry.generation):
            raise RefusalError(
                "missing", f"kept entry {name!r} has been replaced; keeper.get gives the new one"
            )
        return entry

    def drop(self, entry: Entry) -> None:
        """Its holders' own mappings keep the memory."""
        del self.kept[entry.name]
        entry.state = "dropped"
        close_all(entry.descriptors)
        self._forget_if_unused(entry)

    def hold(self, holder: Holder, number: int, entry: Entry) -> None:
        holder.holds[number] = entry
        entry.holders[holder] += 1
        holder.claims.add(entry.span)

    def release(self, holder: Holder, number: int) -> None:
        if entry := holder.holds.pop(number, None):
            entry.holders[holder] -= 1
            if not entry.holders[holder]:
                del entry.holders[holder]
                holder.claims.remove(entry.span)
                self._forget_if_unused(entry)

    def part_with(self, holder: Holder) -> None:
        """Its locks are left alone. If it lives on, its mappings do too."""
        for entry in set(holder.holds.values()):
            del entry.holders[holder]
            self._forget_if_unused(entry)
        holder.claims.close()

    def _check_name_is_free(self, name: str, replaces: bool) -> None:
        if name in self.kept and not replaces:
            raise RefusalError("taken", f"{name!r} is kept already; drop it first, or ask to replace it")

    def _forget_if_unused(self, entry: Entry) -> None:
        if entry.state != "kept" and not entry.holders:
            del self.entries[entry.generation]
            self.total_bytes -= entry.mapped_bytes
            self._ranges.give_back(entry.span)
