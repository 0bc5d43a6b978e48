"""The daemon's table of entries, and of the clients that hold them."""

from __future__ import annotations

import secrets
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice

from .ranges import RangeLocks, Ranges
from .wire import Message, RefusalError, close_all

MAX_ENTRIES = 10_000
_MAX_NAMES_SHOWN = 8


@dataclass(eq=False)
class ClientSession:
    """What the daemon knows of one connected client."""

    range_locks: RangeLocks
    process: int = 0  # This stays 0 until the client has sent `hello`.
    holds: dict[int, Entry] = field(default_factory=dict)  # The key is the id of the request that took it.
    # These are the rest of a listing in progress, and the last generation that it has sent.
    unlisted: deque[Message] = field(default_factory=deque)
    listed_through: int = 0


@dataclass(eq=False)
class Entry:
    """One piece of named device memory.

    Its state is "filling" from `reserve` until `publish`, and then "kept". After a drop or a replacement it
    is "dropped" for as long as a client still holds it.
    """

    name: str
    span: range
    mapped_bytes: int
    content: Message  # The daemon stores the device, shape, dtype and so on, and only clients interpret them.
    may_replace: bool
    state: str = "filling"
    # The generation is random, so that no earlier daemon has used it. It fits in a double, for JSON's sake.
    generation: int = field(default_factory=lambda: secrets.randbits(52) + 1)
    created: float = field(default_factory=time.monotonic)
    descriptors: list[int] = field(default_factory=list)
    holders: Counter[ClientSession] = field(default_factory=Counter)

    def as_message(self) -> Message:
        return {
            "name": self.name,
            "generation": self.generation,
            "state": self.state,
            "address": self.span.start,
            "reserved_bytes": len(self.span),
            "mapped_bytes": self.mapped_bytes,
            "age_seconds": round(time.monotonic() - self.created, 3),
            "holders": sorted(client.process for client in self.holders),
            **self.content,
        }


class Store:
    """All entries and their holds. A method that cannot do what is asked raises RefusalError."""

    def __init__(self, ranges: Ranges, quota_bytes: int | None) -> None:
        self.entries: dict[int, Entry] = {}  # This has every entry that takes memory, by generation.
        self.kept: dict[str, Entry] = {}  # This has those that `get` can find, by name.
        self.total_bytes = 0
        self.quota_bytes = quota_bytes
        self._ranges = ranges

    def reserve(self, name: str, mapped_bytes: int, content: Message, may_replace: bool) -> Entry:
        """Add an entry that has an address but is not visible yet."""
        self._check_name_is_free(name, may_replace)
        # One entry beyond the limit is allowed, so that a full keeper can still replace one.
        if len(self.entries) >= MAX_ENTRIES + (name in self.kept):
            raise RefusalError("limit", f"the keeper has {MAX_ENTRIES:,} entries, its limit; drop some")
        if self.quota_bytes is not None and self.total_bytes + mapped_bytes > self.quota_bytes:
            raise RefusalError(
                "limit",
                f"{name!r} needs {mapped_bytes:,} bytes, and {self.total_bytes:,} of the keeper's quota of "
                f"{self.quota_bytes:,} are in use; drop some of the entries that `rawcuda keep ls` shows",
            )
        entry = Entry(name, self._ranges.allocate(mapped_bytes), mapped_bytes, content, may_replace)
        self.entries[entry.generation] = entry
        self.total_bytes += mapped_bytes
        return entry

    def publish(self, entry: Entry, descriptors: list[int]) -> None:
        """Make a reserved entry visible. It takes over the descriptors, which leaves the list empty."""
        self._check_name_is_free(entry.name, entry.may_replace)
        if entry.name in self.kept:
            self.drop(self.kept[entry.name])
        entry.descriptors, descriptors[:] = descriptors[:], []
        entry.state, entry.created = "kept", time.monotonic()
        self.kept[entry.name] = entry

    def find(self, name: str, generation: int | None = None) -> Entry:
        """Return the visible entry of this name, which must be of this generation if one is given."""
        entry = self.kept.get(name)
        if entry is None:
            names = sorted(islice(self.kept, _MAX_NAMES_SHOWN))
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
        """Hide an entry and close its descriptors. The driver keeps its memory while a client maps it."""
        del self.kept[entry.name]
        entry.state = "dropped"
        close_all(entry.descriptors)
        self._forget_if_unused(entry)

    def hold(self, client: ClientSession, hold_id: int, entry: Entry) -> None:
        """Record that a client is about to map an entry, and lock the entry's addresses on its behalf."""
        client.holds[hold_id] = entry
        entry.holders[client] += 1
        client.range_locks.lock(entry.span)

    def release(self, client: ClientSession, hold_id: int) -> None:
        """End a hold. An unknown id is ignored, since a client also releases the id of a refused request."""
        if entry := client.holds.pop(hold_id, None):
            entry.holders[client] -= 1
            if not entry.holders[client]:
                del entry.holders[client]
                client.range_locks.unlock(entry.span)
                self._forget_if_unused(entry)

    def end_session(self, client: ClientSession) -> None:
        """End all holds of a client that has disconnected.

        Its ranges are not unlocked, since the process may live on with its mappings. The locks go when it
        closes its own descriptor.
        """
        for entry in set(client.holds.values()):
            del entry.holders[client]
            self._forget_if_unused(entry)
        client.range_locks.close()

    def _check_name_is_free(self, name: str, may_replace: bool) -> None:
        if name in self.kept and not may_replace:
            raise RefusalError("taken", f"{name!r} is kept already; drop it first, or ask to replace it")

    def _forget_if_unused(self, entry: Entry) -> None:
        if entry.state != "kept" and not entry.holders:
            del self.entries[entry.generation]
            self.total_bytes -= entry.mapped_bytes
            self._ranges.free(entry.span)
