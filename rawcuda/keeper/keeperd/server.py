"""The listening socket and the loop. Nothing here blocks, so no client can hold up another."""

from __future__ import annotations

import contextlib
import fcntl
import os
import selectors
import socket
import time
from pathlib import Path

from . import wire
from .ranges import Claims, Ranges
from .requests import Reply, Request, out_of_descriptors
from .store import Holder, Store
from .wire import RefusalError

MOST_CLIENTS = 1024
_TICK_SECONDS = 1.0


class Server:
    def __init__(self, path: Path, quota_bytes: int | None, linger_seconds: float) -> None:
        """Raises BlockingIOError if another daemon has this path."""
        self._path, self._lock_path = path, Path(f"{path}.lock")
        self._linger_seconds = linger_seconds
        self._lock = os.open(self._lock_path, os.O_RDONLY | os.O_CREAT, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._store = Store(Ranges(self._lock_path), quota_bytes)
        self._clients: dict[socket.socket, Holder] = {}
        self._selector = selectors.DefaultSelector()
        self._spare = os.dup(self._lock)
        self._farewell: RefusalError | None = None
        self._listen()

    def run(self) -> None:
        last_needed = time.monotonic()
        while self._farewell is None:
            events = self._selector.select(min(_TICK_SECONDS, self._linger_seconds))
            for key, _ in events:
                if key.fileobj is self._listener:
                    self._accept()
                elif self._farewell is None:
                    self._serve(key.data)
            if self._store.entries or events:
                last_needed = time.monotonic()
            elif time.monotonic() - last_needed >= self._linger_seconds:
                self._farewell = RefusalError("idle", "had nothing to keep")
            if not events:
                self._stay_reachable()
        if os.fstat(self._lock).st_nlink:
            self._path.unlink(missing_ok=True)
        for channel in list(self._clients):
            _turn_away(channel, self._farewell)

    def _listen(self) -> None:
        if self._path.is_socket():  # a stale one, since we have the lock
            self._path.unlink()
        self._listener = wire.Channel()
        self._listener.bind(str(self._path))
        self._listener.listen(MOST_CLIENTS)
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)

    def _stay_reachable(self) -> None:
        """Entries that nobody can ask for would take device memory for ever."""
        if not os.fstat(self._lock).st_nlink:
            self._farewell = RefusalError("stopped", "ended because its directory was removed")
        elif not self._path.exists():
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listen()

    def _accept(self) -> None:
        # With the spare closed there is always room to accept, if only to say that there is no more.
        os.close(self._spare)
        try:
            channel, _ = self._listener.accept()
            channel.setblocking(False)
            if refusal := self._admit(channel):
                _turn_away(channel, refusal)
        except OSError:
            pass  # it has given up already
        finally:
            self._spare = os.dup(self._lock)

    def _admit(self, channel: socket.socket) -> RefusalError | None:
        if wire.peer_user(channel) != os.geteuid():
            return RefusalError("forbidden", "this keeper belongs to another user")
        if len(self._clients) >= MOST_CLIENTS:
            return RefusalError("limit", f"the keeper has {MOST_CLIENTS:,} clients, its limit")
        try:
            with self._lock_path.open():  # leaves room for the spare
                self._clients[channel] = Holder(Claims(self._lock_path))
        except OSError:
            return RefusalError("limit", out_of_descriptors())
        self._selector.register(channel, selectors.EVENT_READ, channel)
        return None

    def _serve(self, channel: socket.socket) -> None:
        descriptors: list[int] = []
        try:
            if reply := self._answer(channel, descriptors):
                wire.send(channel, *reply)
        except OSError:  # it has gone, or has left so many replies unread that no more fit
            self._store.part_with(self._clients.pop(channel))
            self._selector.unregister(channel)
            channel.close()
        finally:
            wire.close_all(descriptors)

    def _answer(self, channel: socket.socket, descriptors: list[int]) -> Reply | None:
        message: wire.Message = {}
        try:
            message = wire.receive(channel, descriptors)
            request = Request(self._store, self._clients[channel], message, descriptors)
            reply = request.answer()
            if request.stops_daemon:
                self._farewell = RefusalError("stopped", "was stopped")
        except RefusalError as refusal:
            reply = Reply(refusal.as_message())
        if reply and type(number := message.get("id")) is int:
            reply.message["id"] = number
        return reply


def _turn_away(channel: socket.socket, refusal: RefusalError) -> None:
    with channel, contextlib.suppress(OSError):
        wire.send(channel, refusal.as_message())
        # To close with a request unread would reset the connection, and hide the reason.
        channel.shutdown(socket.SHUT_RD)
        while channel.recv(1):
            pass
