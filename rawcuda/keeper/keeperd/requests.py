"""Checks each request, and answers it."""

from __future__ import annotations

import os
import resource
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import wire
from .store import Holder, Store
from .wire import Message, RefusalError

_PAGE_BYTES = wire.MOST_MESSAGE_BYTES - 256


class Reply(NamedTuple):
    message: Message
    descriptors: Sequence[int] = ()


class Rule(NamedTuple):
    wanted: str
    fits: Callable[[Any], bool]


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**53


def _text(longest: int) -> Rule:
    return Rule(f"1 to {longest} characters", lambda value: type(value) is str and 0 < len(value) <= longest)


_COUNT = Rule("an integer from 0 to 2**53 - 1", _is_count)
_FLAG = Rule("true or false", lambda value: type(value) is bool)
_NAME = _text(wire.LONGEST_NAME)
_CONTENT = {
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
        f"printable ASCII, up to {wire.LONGEST_DTYPE} characters",
        lambda value: _text(wire.LONGEST_DTYPE).fits(value) and value.isascii() and value.isprintable(),
    ),
}


class Request:
    def __init__(self, store: Store, holder: Holder, message: Message, descriptors: list[int]) -> None:
        self.stops_daemon = False
        self._store, self._holder, self._message, self._descriptors = store, holder, message, descriptors

    def answer(self) -> Reply | None:
        operation = self._message.get("op")
        if operation not in ("hello", "reserve", "publish", "get", "release", "drop", "list", "stop"):
            raise RefusalError("malformed", f"there is no op {operation!r:.60}")
        if operation != "hello" and not self._holder.process:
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
        self._holder.process = self._field(
            "process", Rule("a process id", lambda n: _is_count(n) and 0 < n < 2**31)
        )
        return Reply({"version": wire.VERSION, "process": os.getpid()}, [self._holder.claims.descriptor])

    def _reserve(self) -> Reply:
        number, name, mapped_bytes = (
            self._new_hold(),
            self._field("name", _NAME),
            self._field("mapped_bytes", _COUNT),
        )
        content = {key: self._field(key, rule) for key, rule in _CONTENT.items()}
        if not content["offset"] <= content["nbytes"] <= mapped_bytes:
            raise RefusalError("malformed", "offset is at most nbytes, and nbytes at most mapped_bytes")
        entry = self._store.reserve(name, mapped_bytes, content, self._field("replace", _FLAG, False))
        self._store.hold(self._holder, number, entry)
        return Reply(entry.as_message())

    def _publish(self) -> Reply:
        entry = self._holder.holds.get(self._field("hold", _COUNT))
        if entry is None or entry.state != "filling":
            raise RefusalError("malformed", "hold is the id of a reserve that is not yet published")
        if len(self._descriptors) != 1 + entry.content["is_tree"]:
            raise RefusalError("limit", f"the memory's descriptor did not arrive: {out_of_descriptors()}")
        self._store.publish(entry, self._descriptors)
        return Reply({})

    def _get(self) -> Reply:
        number = self._new_hold()
        entry = self._store.find(self._field("name", _NAME), self._field("generation", _COUNT, None))
        self._store.hold(self._holder, number, entry)
        return Reply(entry.as_message(), entry.descriptors)

    def _release(self) -> None:
        self._store.release(self._holder, self._field("hold", _COUNT))

    def _drop(self) -> Reply:
        self._store.drop(self._store.find(self._field("name", _NAME)))
        return Reply({})

    def _list(self) -> Reply:
        """Send the next page. All pages show one moment, so no replaced name is doubled or missed."""
        client, entries, after = self._holder, self._store.entries, self._field("after", _COUNT, 0)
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

    def _new_hold(self) -> int:
        number: int = self._field("id", _COUNT)
        if number in self._holder.holds:
            raise RefusalError("malformed", f"id {number} names a hold already")
        return number

    def _field(self, key: str, rule: Rule, default: object = ...) -> Any:
        value = self._message.get(key)
        if value is None and default is not ...:
            return default
        if not rule.fits(value):
            raise RefusalError("malformed", f"{key} takes {rule.wanted}")
        return value


def out_of_descriptors() -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return f"the keeper's daemon has used its {limit:,} file descriptors; drop some entries"
