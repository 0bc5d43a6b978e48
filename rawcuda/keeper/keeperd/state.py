"""Everything that has to outlive a daemon, and the changes that can be made to it.

The state changes only through `State.apply`, which is given a *change*: a JSON object with descriptors. It
decides nothing by itself, so a process that applies the same changes has the same state. That is how the
standby keeps up, and how a successor is given the state. docs/keeper-protocol.md lists the changes.
"""

from __future__ import annotations

import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from . import wire
from .endpoint import Endpoint
from .ranges import REGION, SLOT, RangeLocks
from .wire import Message

# This versions the changes, which one release of the daemon hands over to another.
FORMAT = 1


@dataclass(eq=False)
class ClientSession:
    """What the daemon knows of one connected client."""

    number: int
    channel: wire.Channel
    range_locks: RangeLocks
    process: int = 0  # This and the protocol's version stay 0 until the client has sent `hello`.
    version: int = 0
    holds: dict[int, Entry] = field(default_factory=dict)  # The key is the id of the request that took it.
    # These are the rest of a listing in progress, and the last generation that it has sent. A standby does
    # not have them, so a client starts its listing again if another process answers.
    unlisted: deque[Message] = field(default_factory=deque)
    listed_through: int = 0


@dataclass(eq=False)
class Entry:
    """One piece of named device memory.

    Its state is "filling" from `reserve` until `publish`, and then "kept". After a drop or a replacement it
    is "dropped" for as long as a client still holds it.
    """

    name: str
    generation: int
    address: int
    reserved_bytes: int
    mapped_bytes: int
    content: Message  # The daemon stores the device, shape, dtype and so on, and only clients interpret them.
    created: float  # This is by time.monotonic, which is the same in all processes.
    state: str = "filling"
    may_replace: bool = False
    offloaded: bool = False  # If so, the first descriptor is a file in host memory.
    descriptors: list[int] = field(default_factory=list)
    holders: Counter[ClientSession] = field(default_factory=Counter)

    @property
    def span(self) -> range:
        return range(self.address, self.address + self.reserved_bytes)

    @property
    def device_bytes(self) -> int:
        return 0 if self.offloaded else self.mapped_bytes

    def as_record(self) -> Message:
        """Return the fields that a change needs to add this entry."""
        return {key: value for key, value in vars(self).items() if key not in ("descriptors", "holders")}

    def as_message(self) -> Message:
        """Return the entry as clients see it."""
        return {
            "name": self.name,
            "generation": self.generation,
            "state": self.state,
            "address": self.address,
            "reserved_bytes": self.reserved_bytes,
            "mapped_bytes": self.mapped_bytes,
            "offloaded": self.offloaded,
            "age_seconds": round(time.monotonic() - self.created, 3),
            "holders": sorted(client.process for client in self.holders),
            **self.content,
        }


@dataclass
class Settings:
    """What the user can choose when a keeper starts."""

    quota_bytes: int | None = None
    linger_seconds: float = 60
    predecessor: int | None = None  # This is the process id of a daemon of version 1 that was replaced.


class State:
    """The endpoint, the settings, the entries, the clients and their holds."""

    endpoint: Endpoint

    def __init__(self, path: Path, endpoint: Endpoint | None = None) -> None:
        """Without an endpoint, the first change must give it one."""
        self.path, self.settings = path, Settings()
        if endpoint:
            self.endpoint = endpoint
        self.entries: dict[int, Entry] = {}  # This has every entry that takes memory, by generation.
        self.kept: dict[str, Entry] = {}  # This has those that `get` can find, by name.
        self.clients: dict[int, ClientSession] = {}
        # These entries were got for an offload, under this client and hold, and nobody has got them since.
        self.offloading: dict[Entry, tuple[ClientSession, int]] = {}
        self.device_bytes = 0
        self.last_change: Message = {}
        self.last_needed = time.monotonic()
        self.next_client = 1
        # Ranges are given out in turn, so that a stale pointer is slow to become valid again. A random start
        # makes it unlikely that two daemons give the same address to one process.
        self.next_address = random.choice(REGION[::SLOT])
        self._lock_updates: list[Callable[[], None]] = []

    def apply(self, change: Message, descriptors: list[int]) -> None:
        """Make a change. The descriptors that it keeps are removed from the list."""
        self.last_change, self._lock_updates = change, []
        getattr(self, f"_apply_{change['change']}")(change, descriptors)

    def update_locks(self) -> None:
        """Lock and unlock the ranges that the last change affected. It is safe to do this twice.

        The daemon and its standby share these locks, so only the one that serves the clients calls this.
        """
        for update in self._lock_updates:
            update()

    def as_changes(self, *, without: ClientSession) -> Iterator[tuple[Message, list[int]]]:
        """Yield the changes that build this state from nothing."""
        yield self.endpoint.as_change()
        yield {"change": "settings", "settings": vars(self.settings)}, []
        for entry in self.entries.values():
            yield {"change": "add", "entry": entry.as_record()}, entry.descriptors
        for client in self.clients.values():
            if client is not without:
                about = {"client": client.number}
                yield {"change": "join", **about}, [client.channel.fileno(), client.range_locks.descriptor]
                yield {"change": "hello", **about, "process": client.process, "version": client.version}, []
                for hold, entry in client.holds.items():
                    yield {"change": "hold", **about, "id": hold, "generation": entry.generation}, []
        for client, hold in self.offloading.values():
            yield {"change": "offloading", "client": client.number, "id": hold}, []

    def _apply_endpoint(self, change: Message, descriptors: list[int]) -> None:
        if hasattr(self, "endpoint"):
            self.endpoint.close()
        self.endpoint = Endpoint.from_change(self.path, change, descriptors)

    def _apply_settings(self, change: Message, _descriptors: list[int]) -> None:
        self.settings = Settings(**change["settings"])

    def _apply_join(self, change: Message, descriptors: list[int]) -> None:
        number, (channel, range_locks) = change["client"], wire.take_all(descriptors)
        self.clients[number] = ClientSession(number, wire.Channel(channel), RangeLocks(range_locks))
        self.clients[number].channel.setblocking(False)
        self.next_client = max(self.next_client, number + 1)

    def _apply_hello(self, change: Message, _descriptors: list[int]) -> None:
        client = self.clients[change["client"]]
        client.process, client.version = change["process"], change["version"]

    def _apply_leave(self, change: Message, _descriptors: list[int]) -> None:
        """End all holds of a client that has disconnected.

        Its ranges are not unlocked, since the process may live on with its mappings. The locks go when it
        closes its own descriptor.
        """
        client = self.clients.pop(change["client"])
        for entry in set(client.holds.values()):
            del entry.holders[client]
            self._after_release(entry)
        client.channel.close()
        client.range_locks.close()

    def _apply_refusal(self, _change: Message, _descriptors: list[int]) -> None:
        """Change nothing. As `last_change`, this tells a standby which client was being answered."""

    def _apply_handover(self, _change: Message, _descriptors: list[int]) -> None:
        """Change nothing. As `last_change`, this tells a standby that a handover was cut short."""

    def _apply_add(self, change: Message, descriptors: list[int]) -> None:
        """Add an entry, and a hold on it if the change names a client."""
        entry = Entry(**change["entry"], descriptors=wire.take_all(descriptors))
        self.entries[entry.generation] = entry
        if entry.state == "kept":
            self.kept[entry.name] = entry
        self.device_bytes += entry.device_bytes
        self.next_address = entry.span.stop
        self._lock_updates.append(partial(self.endpoint.ranges.own.lock, entry.span))
        if "client" in change:
            self._apply_hold({**change, "generation": entry.generation}, descriptors)

    def _apply_hold(self, change: Message, descriptors: list[int]) -> None:
        client, entry = self.clients[change["client"]], self.entries[change["generation"]]
        client.holds[change["id"]] = entry
        entry.holders[client] += 1
        self._lock_updates.append(partial(client.range_locks.lock, entry.span))
        self.offloading.pop(entry, None)  # The new holder may write to it, so a copy could be out of date.
        if change.get("to_offload"):
            self._apply_offloading(change, descriptors)

    def _apply_offloading(self, change: Message, _descriptors: list[int]) -> None:
        client = self.clients[change["client"]]
        self.offloading[client.holds[change["id"]]] = client, change["id"]

    def _apply_release(self, change: Message, _descriptors: list[int]) -> None:
        client = self.clients[change["client"]]
        entry = client.holds.pop(change["hold"])
        entry.holders[client] -= 1
        if not entry.holders[client]:
            del entry.holders[client]
            self._lock_updates.append(partial(client.range_locks.unlock, entry.span))
            self._after_release(entry)

    def _apply_publish(self, change: Message, descriptors: list[int]) -> None:
        entry = self.entries[change["generation"]]
        if entry.name in self.kept:
            self._hide(self.kept[entry.name])
        entry.descriptors, entry.state, entry.created = wire.take_all(descriptors), "kept", change["created"]
        self.kept[entry.name] = entry

    def _apply_move(self, change: Message, descriptors: list[int]) -> None:
        """Exchange an entry's device memory for host memory, or the reverse."""
        entry = self.entries[change["generation"]]
        wire.close_all(entry.descriptors[:1])
        entry.descriptors[0] = descriptors.pop()
        self.device_bytes -= entry.device_bytes
        entry.offloaded = change["offloaded"]
        self.device_bytes += entry.device_bytes
        self.offloading.pop(entry, None)

    def _apply_drop(self, change: Message, _descriptors: list[int]) -> None:
        self._hide(self.entries[change["generation"]])

    def _hide(self, entry: Entry) -> None:
        """Hide an entry and close its descriptors. The driver keeps its memory while a client maps it."""
        del self.kept[entry.name]
        entry.state = "dropped"
        wire.close_all(entry.descriptors)
        self._after_release(entry)

    def _after_release(self, entry: Entry) -> None:
        """Forget an entry that can no longer be found, once nobody holds it."""
        self.offloading.pop(entry, None)
        if entry.state != "kept" and not entry.holders:
            del self.entries[entry.generation]
            self.device_bytes -= entry.device_bytes
            self._lock_updates.append(partial(self.endpoint.ranges.own.unlock, entry.span))
