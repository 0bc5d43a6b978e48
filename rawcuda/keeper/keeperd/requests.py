"""Validates each request and carries it out, with one method for each operation of the protocol."""

from __future__ import annotations

import os
import resource
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from . import wire
from .state import FORMAT, ClientSession, Entry, State
from .wire import Message, RefusalError

MAX_ENTRIES = 10_000
_MAX_NAMES_SHOWN = 8
_PAGE_BYTES = wire.MAX_MESSAGE_BYTES - 256  # The rest is for the reply's other fields.
# These are the operations of the protocol, and the version that each came with.
_OPERATIONS = {
    **dict.fromkeys(["hello", "reserve", "publish", "get", "release", "drop", "list", "stop"], 1),
    **dict.fromkeys(["describe", "move", "handover"], 2),
}


class Reply(NamedTuple):
    """A message for a client, and the file descriptors to send with it."""

    message: Message
    descriptors: Sequence[int] = ()


class Rule(NamedTuple):
    """The valid values of a field: in words for an error message, and as a test."""

    wanted: str
    accepts: Callable[[Any], bool]


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**53


def _text(max_length: int) -> Rule:
    return Rule(
        f"1 to {max_length} characters", lambda value: type(value) is str and 0 < len(value) <= max_length
    )


_COUNT = Rule("an integer from 0 to 2**53 - 1", _is_count)
_FLAG = Rule("true or false", lambda value: type(value) is bool)
_NAME = _text(wire.MAX_NAME_LENGTH)
VERSION_1_CONTENT = {
    "device": _text(64),
    "nbytes": _COUNT,
    "offset": _COUNT,
    "is_tree": _FLAG,
    "order": Rule('"C" or "F"', lambda value: value in ("C", "F")),
    "shape": Rule(
        "a list of up to 64 lengths",
        lambda value: type(value) is list and len(value) <= 64 and all(map(_is_count, value)),
    ),
    "dtype": Rule(
        f"printable ASCII, up to {wire.MAX_DTYPE_LENGTH} characters",
        lambda value: _text(wire.MAX_DTYPE_LENGTH).accepts(value) and value.isascii() and value.isprintable(),
    ),
}
_OPTIONAL_CONTENT = {"is_mapping": _FLAG, "source": _text(64), "fingerprint": _text(64)}


class Request:
    """One message from one client, with the file descriptors that came with it.

    A request makes at most one change, through `commit`, and only after all its checks have passed.
    """

    def __init__(
        self,
        state: State,
        commit: Callable[[Message, list[int]], None],
        client: ClientSession,
        message: Message,
        descriptors: list[int],
    ) -> None:
        self.stops_daemon = self.hands_over = False
        self._state, self._commit_change, self._client = state, commit, client
        self._message, self._descriptors = message, descriptors

    def answer(self, last_change: Message | None = None, standby: int | None = None) -> Reply | None:
        """Carry out the request and return its reply, if it has one. Raise RefusalError if it is refused.

        If `last_change` came from this very request, only the reply is made again. `standby` is a process id.
        """
        operation = self._message.get("op")
        if type(operation) is not str or operation not in _OPERATIONS:
            raise RefusalError("malformed", f"there is no op {operation!r:.60}")
        if operation == "hello":
            return self._hello(standby)
        if not self._client.version:
            raise RefusalError("malformed", "the first request is hello")
        if self._client.version < _OPERATIONS[operation]:
            raise RefusalError("version", f"{operation} needs version {_OPERATIONS[operation]} in hello")
        if last_change and "id" in last_change and _identity(last_change) == _identity(self._message):
            return self._held_entry() if operation in ("get", "reserve") else Reply({})
        reply: Reply | None = getattr(self, f"_{operation}")()
        return reply

    def _hello(self, standby: int | None) -> Reply:
        client, oldest = self._client, self._field("version", _COUNT)
        version = min(max(self._field("newest_version", _COUNT, 0), oldest), wire.VERSION)
        if version < max(oldest, 1):
            raise RefusalError(
                "version",
                f"the keeper's daemon (process {os.getpid()}) speaks versions 1 to {wire.VERSION} of the "
                f"protocol, not {oldest}; `rawcuda keep restart` upgrades it",
            )
        process = self._field("process", Rule("a process id", lambda n: _is_count(n) and 0 < n < 2**31))
        if (client.process, client.version) != (process, version):
            self._commit("hello", process=process, version=version)
        about = {"process": os.getpid(), "standby": standby, "predecessor": self._state.settings.predecessor}
        return Reply({"version": version, **about}, [client.range_locks.descriptor])

    def _reserve(self) -> Reply:
        state, name = self._state, self._field("name", _NAME)
        self._check_hold_id()
        mapped_bytes, may_replace = self._field("mapped_bytes", _COUNT), self._field("replace", _FLAG, False)
        content = {key: self._field(key, rule) for key, rule in VERSION_1_CONTENT.items()}
        if self._client.version > 1:
            given = {key: self._field(key, rule, None) for key, rule in _OPTIONAL_CONTENT.items()}
            content |= {key: value for key, value in given.items() if value}
        if not content["offset"] <= content["nbytes"] <= mapped_bytes:
            raise RefusalError("malformed", "offset must be at most nbytes, and nbytes at most mapped_bytes")
        self._check_name_is_free(name, may_replace)
        # One entry beyond the limit is allowed, so that a full keeper can still replace one.
        if len(state.entries) >= MAX_ENTRIES + (name in state.kept):
            raise RefusalError("limit", f"the keeper has {MAX_ENTRIES:,} entries, its limit; drop some")
        self._check_quota(name, mapped_bytes)
        span = state.endpoint.ranges.find_free(mapped_bytes, state.next_address)
        # The generation is random, so that no earlier daemon has used it. It fits in a double, as JSON needs.
        generation, now = secrets.randbits(52) + 1, time.monotonic()
        entry = Entry(
            name, generation, span.start, len(span), mapped_bytes, content, now, may_replace=may_replace
        )
        self._commit("add", entry=entry.as_record())
        return self._held_entry()

    def _publish(self) -> Reply:
        entry = self._client.holds.get(self._field("hold", _COUNT))
        if entry is None or entry.state != "filling":
            raise RefusalError("malformed", "hold is the id of a reserve that is not yet published")
        self._check_descriptors(descriptor_count(entry.content))
        self._check_name_is_free(entry.name, entry.may_replace)
        self._commit("publish", self._descriptors, generation=entry.generation, created=time.monotonic())
        return Reply({})

    def _get(self) -> Reply:
        self._check_hold_id()
        entry, to_offload = self._find(), self._field("to_offload", _FLAG, False)
        if self._client.version == 1 and entry.content.get("is_mapping"):
            advice = "which this client is too old to open; upgrade its rawcuda"
            raise RefusalError("version", f"kept entry {entry.name!r} is a mapping of arrays, {advice}")
        if self._client.version == 1 and entry.offloaded:
            advice = "and this client is too old to bring it back; get it once with a newer rawcuda"
            raise RefusalError("version", f"kept entry {entry.name!r} is offloaded to host memory, {advice}")
        if to_offload and not entry.offloaded:
            self._check_nobody_holds(entry)
        self._commit("hold", generation=entry.generation, to_offload=to_offload)
        return self._held_entry()

    def _describe(self) -> Reply:
        entry = self._find()
        return Reply(entry.as_message(), entry.descriptors[1:])

    def _move(self) -> Reply:
        hold, offloaded = self._field("hold", _COUNT), self._field("offloaded", _FLAG)
        entry = self._client.holds.get(hold)
        if entry is None or entry.state == "filling":
            raise RefusalError("malformed", "hold is the id of a get")
        if entry.state == "dropped":
            raise RefusalError("missing", f"kept entry {entry.name!r} was dropped or replaced meanwhile")
        self._check_descriptors(1)
        if offloaded and self._state.offloading.get(entry) != (self._client, hold):
            raise RefusalError("busy", f"cannot offload {entry.name!r}, because a client got it meanwhile")
        if entry.offloaded == offloaded:
            raise RefusalError("busy", f"another client has moved {entry.name!r} meanwhile; try again")
        if not offloaded:
            self._check_quota(entry.name, entry.mapped_bytes)
        self._commit("move", self._descriptors, generation=entry.generation, offloaded=offloaded)
        return Reply({})

    def _release(self) -> None:
        """End a hold. An unknown id is ignored, since a client also releases the id of a refused request."""
        if (hold := self._field("hold", _COUNT)) in self._client.holds:
            self._commit("release", hold=hold)

    def _drop(self) -> Reply:
        self._commit("drop", generation=self._find().generation)
        return Reply({})

    def _list(self) -> Reply:
        """Send the next page. All pages show one moment, so no replaced name is doubled or missed."""
        client, entries, after = self._client, self._state.entries, self._field("after", _COUNT, 0)
        if not client.unlisted or after != client.listed_through:
            generations = sorted(generation for generation in entries if generation > after)
            client.unlisted = deque(entries[generation].as_message() for generation in generations)
        page, room = [], _PAGE_BYTES
        while client.unlisted and (room := room - len(wire.encode(client.unlisted[0])) - 1) >= 0:
            page.append(client.unlisted.popleft())
            client.listed_through = page[-1]["generation"]
        about = {"quota_bytes": self._state.settings.quota_bytes, "process": os.getpid()}
        return Reply({"entries": page, "more": bool(client.unlisted), **about})

    def _stop(self) -> Reply:
        count = sum(entry.state != "dropped" for entry in self._state.entries.values())
        if not self._field("force", _FLAG, False) and count:
            entries = "1 entry" if count == 1 else f"{count:,} entries"
            raise RefusalError(
                "busy", f"stopping would discard {entries}; `rawcuda keep stop --force` does so"
            )
        self.stops_daemon = True
        return Reply({})

    def _handover(self) -> None:
        if (wanted := self._field("format", _COUNT)) < FORMAT:
            raise RefusalError("version", f"its state is in format {FORMAT}, and this one reads {wanted}")
        if self._client.holds:
            raise RefusalError("malformed", "a successor must not hold any entry")
        self._commit("handover")
        self.hands_over = True

    def _commit(self, kind: str, descriptors: list[int] | None = None, **fields: object) -> None:
        """Make this request's change, and name the request in it if that has an id."""
        change = {"change": kind, "client": self._client.number, **fields}
        if _is_count(self._message.get("id")) and kind != "release":
            change |= {"op": self._message["op"], "id": self._message["id"]}
        self._commit_change(change, descriptors or [])

    def _held_entry(self) -> Reply:
        entry = self._client.holds[self._message["id"]]
        return Reply(entry.as_message(), entry.descriptors)

    def _find(self) -> Entry:
        """Return the visible entry that the request names, which must be of its generation if it has one."""
        kept, name = self._state.kept, self._field("name", _NAME)
        generation, entry = self._field("generation", _COUNT, None), kept.get(name)
        if entry is None:
            names = sorted(islice(kept, _MAX_NAMES_SHOWN))
            others = len(kept) - len(names)
            shown = ", ".join(map(repr, names)) + (f" and {others:,} more" if others else "")
            raise RefusalError(
                "missing", f"nothing is kept as {name!r}; the keeper has {shown or 'no entries'}"
            )
        if generation not in (None, entry.generation):
            raise RefusalError(
                "missing", f"kept entry {name!r} has been replaced; keeper.get gives the new one"
            )
        return entry

    def _check_name_is_free(self, name: str, may_replace: bool) -> None:
        if name in self._state.kept and not may_replace:
            raise RefusalError("taken", f"{name!r} is kept already; drop it first, or ask to replace it")

    def _check_quota(self, name: str, mapped_bytes: int) -> None:
        quota_bytes, used_bytes = self._state.settings.quota_bytes, self._state.device_bytes
        if quota_bytes is not None and used_bytes + mapped_bytes > quota_bytes:
            raise RefusalError(
                "limit",
                f"{name!r} needs {mapped_bytes:,} bytes, and {used_bytes:,} of the keeper's quota of "
                f"{quota_bytes:,} are in use; drop some of the entries that `rawcuda keep ls` shows",
            )

    def _check_nobody_holds(self, entry: Entry) -> None:
        if entry.holders:
            holder = f"process {min(client.process for client in entry.holders)}"
        elif self._state.endpoint.ranges.is_locked_by_client(entry.span):
            holder = "a process that is no longer connected to the keeper"
        else:
            return
        raise RefusalError(
            "busy", f"cannot offload {entry.name!r}, because {holder} holds it; close its buffers there first"
        )

    def _check_descriptors(self, count: int) -> None:
        if len(self._descriptors) != count:
            raise RefusalError("limit", f"the memory's descriptor did not arrive: {descriptor_limit_text()}")

    def _check_hold_id(self) -> None:
        if (hold_id := self._field("id", _COUNT)) in self._client.holds:
            raise RefusalError("malformed", f"id {hold_id} already names a hold; use a new id")

    def _field(self, key: str, rule: Rule, default: object = ...) -> Any:
        """Return a field that the rule accepts. One without a default is required."""
        value = self._message.get(key)
        if value is None and default is not ...:
            return default
        if not rule.accepts(value):
            raise RefusalError("malformed", f"{key} takes {rule.wanted}")
        return value


def descriptor_count(content: Message) -> int:
    """Return how many descriptors an entry has: its memory's, and that of a tree's or a mapping's layout."""
    return 2 if content["is_tree"] or content.get("is_mapping") else 1


def _identity(message: Message) -> tuple[object, object]:
    return message.get("op"), message.get("id")


def descriptor_limit_text() -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return f"the keeper's daemon has used its {limit:,} file descriptors; drop some entries"
