"""Takes the entries of a daemon that speaks only version 1 of the protocol, and so cannot hand them over.

That daemon goes on serving while we fetch its entries like any client. To miss none, we first lock every
address in its lock file, which makes it refuse new entries, and wait for those that are being filled.
"""

from __future__ import annotations

import contextlib
import socket
import time
from pathlib import Path

from . import paths, wire
from .endpoint import Endpoint
from .handover import ask
from .ranges import REGION, RangeLocks
from .requests import VERSION_1_CONTENT, descriptor_count
from .state import Entry, State
from .wire import Message, RefusalError

FILLING_TIMEOUT_SECONDS = 10.0


def take_entries(path: Path, channel: socket.socket, process: int) -> State:
    """Return a state with the old daemon's entries and quota, and stop that daemon.

    If this raises, the old daemon still has its entries and its socket.
    """
    old_lock_file = RangeLocks.open(paths.lock_path(path))
    old_lock_file.lock(REGION)
    listed, quota_bytes = _wait_for_puts(channel)
    fetched = [entry for message in listed if (entry := _fetch(channel, message))]

    state = State(path, Endpoint.open(path, evict=True))
    state.settings.quota_bytes, state.settings.predecessor = quota_bytes, process
    # From here on nothing may fail, since the old daemon exits when it finds its lock file replaced.
    dropped: set[int] = set()
    with contextlib.suppress(OSError, RefusalError):
        dropped = {entry["generation"] for entry in _list(channel)[0] if entry["state"] == "dropped"}
        ask(channel, {"op": "stop", "force": True})
        channel.recv(wire.MAX_MESSAGE_BYTES)  # Its farewell shows that it has stopped serving.
    old_lock_file.unlock(REGION)
    state.endpoint.ranges.also_check(old_lock_file)  # Its clients' locks are there.
    for entry in fetched:
        if entry.generation not in dropped:
            state.apply({"change": "add", "entry": entry.as_record()}, entry.descriptors)
            state.update_locks()
        wire.close_all(entry.descriptors)
    return state


def _wait_for_puts(channel: socket.socket) -> tuple[list[Message], int | None]:
    """Return the entries and the quota, once no entry is being filled."""
    deadline = time.monotonic() + FILLING_TIMEOUT_SECONDS
    while True:
        entries, quota_bytes = _list(channel)
        filling = next((entry for entry in entries if entry["state"] == "filling"), None)
        if filling is None:
            return entries, quota_bytes
        if time.monotonic() > deadline:
            raise RefusalError("busy", f"{filling['name']!r} is still being filled; try again after that")
        time.sleep(0.005)


def _list(channel: socket.socket) -> tuple[list[Message], int | None]:
    entries: list[Message] = []
    while True:
        page = ask(channel, {"op": "list", "after": entries[-1]["generation"] if entries else 0})
        entries += page["entries"]
        if not page["more"]:
            return entries, page["quota_bytes"]


def _fetch(channel: socket.socket, listed: Message) -> Entry | None:
    """Return a listed entry with its descriptors, or None if it has been dropped."""
    descriptors, name, generation = list[int](), listed["name"], listed["generation"]
    try:
        ask(channel, {"op": "get", "id": generation, "name": name, "generation": generation}, descriptors)
    except RefusalError as refusal:
        if refusal.code == "missing":
            return None
        raise
    content = {key: listed[key] for key in VERSION_1_CONTENT}
    if len(descriptors) != descriptor_count(content):
        raise RefusalError("limit", "it has too many open files; raise `ulimit -Hn`")
    sizes = listed["address"], listed["reserved_bytes"], listed["mapped_bytes"]
    created = time.monotonic() - listed["age_seconds"]
    return Entry(name, generation, *sizes, content, created, "kept", descriptors=descriptors)
