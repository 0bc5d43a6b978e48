"""Validates each request and carries it out, with one method for each operation of the protocol."""

from __future__ import annotations

import os
import resource
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import wire
from .store import ClientSession, Store
from .wire import Message, RefusalError

_PAGE_BYTES = wire.MAX_MESSAGE_BYTES - 256  # The rest is for the reply's other fields.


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
_CONTENT_RULES = {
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


class Request:
    """One message from one client, with the file descriptors that came with it."""

    def __init__(self, store: Store, client: ClientSession, message: Message, descriptors: list[int]) -> None:
        self.stops_daemon = False
        self._store, self._client, self._message, self._descriptors = store, client, message, descriptors

    def answer(self) -> Reply | None:
        """Carry out the request and return its reply, if it has one. Raise RefusalError if it is refused."""
        operation = self._message.get("op")
        if operation not in ("hello", "reserve", "publish", "get", "release", "drop", "list", "stop"):
            raise RefusalError("malformed", f"there is no op {operation!r:.60}")
        if operation != "hello" and not self._client.process:
            raise RefusalError("malformed", "the first request is hello")
        reply: Reply | None = getattr(self, f"_{operation}")()
        return reply

    def _hello(self) -> Reply:
        if (version := self._field("version", _COUNT)) != wire.VERSION:
            raise RefusalError(
                "version",
                f"the keeper's daemon (process {os.getpid()}) speaks version {wire.VERSION} of the protocol, "
                f"not {version}; stop it with the rawcuda that started it",
            )
        self._client.process = self._field(
            "process", Rule("a process id", lambda n: _is_count(n) and 0 < n < 2**31)
        )
        return Reply({"version": wire.VERSION, "process": os.getpid()}, [self._client.range_locks.descriptor])

    def _reserve(self) -> Reply:
        hold_id, name = self._new_hold_id(), self._field("name", _NAME)
        mapped_bytes = self._field("mapped_bytes", _COUNT)
        content = {key: self._field(key, rule) for key, rule in _CONTENT_RULES.items()}
        if not content["offset"] <= content["nbytes"] <= mapped_bytes:
            raise RefusalError("malformed", "offset must be at most nbytes, and nbytes at most mapped_bytes")
        entry = self._store.reserve(name, mapped_bytes, content, self._field("replace", _FLAG, False))
        self._store.hold(self._client, hold_id, entry)
        return Reply(entry.as_message())

    def _publish(self) -> Reply:
        entry = self._client.holds.get(self._field("hold", _COUNT))
        if entry is None or entry.state != "filling":
            raise RefusalError("malformed", "hold is the id of a reserve that is not yet published")
        if len(self._descriptors) != 1 + entry.content["is_tree"]:
            raise RefusalError("limit", f"the memory's descriptor did not arrive: {descriptor_limit_text()}")
        self._store.publish(entry, self._descriptors)
        return Reply({})

    def _get(self) -> Reply:
        hold_id = self._new_hold_id()
        entry = self._store.find(self._field("name", _NAME), self._field("generation", _COUNT, None))
        self._store.hold(self._client, hold_id, entry)
        return Reply(entry.as_message(), entry.descriptors)

    def _release(self) -> None:
        self._store.release(self._client, self._field("hold", _COUNT))

    def _drop(self) -> Reply:
        self._store.drop(self._store.find(self._field("name", _NAME)))
        return Reply({})

    def _list(self) -> Reply:
        """Send the next page. All pages show one moment, so no replaced name is doubled or missed."""
        client, entries, after = self._client, self._store.entries, self._field("after", _COUNT, 0)
        if not client.unlisted or after != client.listed_through:
            generations = sorted(generation for generation in entries if generation > after)
            client.unlisted = deque(entries[generation].as_message() for generation in generations)
        page, room = [], _PAGE_BYTES
        while client.unlisted and (room := room - len(wire.encode(client.unlisted[0])) - 1) >= 0:
            page.append(client.unlisted.popleft())
            client.listed_through = page[-1]["generation"]
        return Reply({"entries": page, "more": bool(client.unlisted), "quota_bytes": self._store.quota_bytes})

    def _stop(self) -> Reply:
        count = sum(entry.state != "dropped" for entry in self._store.entries.values())
        if not self._field("force", _FLAG, False) and count:
            entries = "1 entry" if count == 1 else f"{count:,} entries"
            raise RefusalError(
                "busy", f"stopping would discard {entries}; `rawcuda keep stop --force` does so"
            )
        self.stops_daemon = True
        return Reply({})

    def _new_hold_id(self) -> int:
        hold_id: int = self._field("id", _COUNT)
        if hold_id in self._client.holds:
            raise RefusalError("malformed", f"id {hold_id} already names a hold; use a new id")
        return hold_id

    def _field(self, key: str, rule: Rule, default: object = ...) -> Any:
        """Return a field that the rule accepts. One without a default is required."""
        value = self._message.get(key)
        if value is None and default is not ...:
            return default
        if not rule.accepts(value):
            raise RefusalError("malformed", f"{key} takes {rule.wanted}")
        return value


def descriptor_limit_text() -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return f"the keeper's daemon has used its {limit:,} file descriptors; drop some entries"
