"""The listening socket and the loop. Nothing here blocks, so no client can hold up another."""

from __future__ import annotations

import contextlib
import errno
import os
import selectors
import socket
import time
from pathlib import Path
from typing import cast

from . import wire
from .endpoint import Endpoint
from .ranges import Claims
from .requests import Reply, Request, out_of_descriptors
from .store import Holder, Store
from .wire import RefusalError

MOST_CLIENTS = 1024
_TICK_SECONDS = 1.0


class Server:
    def __init__(self, path: Path, quota_bytes: int | None, linger_seconds: float) -> None:
        """Raises BlockingIOError if another daemon has this path."""
        self._linger_seconds = linger_seconds
        self._selector = selectors.DefaultSelector()
        self._endpoint = Endpoint(path, self._selector)
        self._store = Store(self._endpoint.ranges, quota_bytes)
        self._clients: dict[socket.socket, Holder] = {}
        self._spare = os.open(os.devnull, os.O_RDONLY)
        self._farewell: RefusalError | None = None

    def run(self) -> None:
        last_needed = last_checked = time.monotonic()
        while self._farewell is None:
            events = self._selector.select(min(_TICK_SECONDS, self._linger_seconds))
            for key, _ in events:
                if key.data is None:
                    self._accept(cast(socket.socket, key.fileobj))
                elif self._farewell is None:
                    self._serve(key.data)
            now = time.monotonic()
            if self._store.entries or events:
                last_needed = now
            elif now - last_needed >= self._linger_seconds:
                self._farewell = RefusalError("idle", "had nothing to keep")
            if not events or now - last_checked >= _TICK_SECONDS:
                last_checked = now
                self._stay_reachable()
        self._endpoint.close()
        for channel in list(self._clients):
            _turn_away(channel, self._farewell)

    def _stay_reachable(self) -> None:
        if self._endpoint.was_removed_by_user():
            self._farewell = RefusalError("stopped", "ended because its directory was removed")
        else:
            with contextlib.suppress(OSError):  # The entries stay, and the next tick tries again.
                self._endpoint.restore()

    def _accept(self, listener: socket.socket) -> None:
        # With the spare closed there is always room to accept, if only to say that there is no more.
        os.close(self._spare)
        try:
            channel, _ = listener.accept()
            channel.setblocking(False)
            self._stay_reachable()  # A new client needs the lock file.
            if refusal := self._farewell or self._admit(channel):
                _turn_away(channel, refusal)
        except OSError:
            pass  # it has given up already
        finally:
            self._spare = os.open(os.devnull, os.O_RDONLY)

    def _admit(self, channel: socket.socket) -> RefusalError | None:
        if wire.peer_user(channel) != os.geteuid():
            return RefusalError("forbidden", "this keeper belongs to another user")
        if len(self._clients) >= MOST_CLIENTS:
            return RefusalError("limit", f"the keeper has {MOST_CLIENTS:,} clients, its limit")
        lock_path = self._endpoint.lock_path
        try:
            with lock_path.open():  # leaves room for the spare
                self._clients[channel] = Holder(Claims(lock_path))
        except OSError as error:
            if error.errno == errno.EMFILE:
                return RefusalError("limit", out_of_descriptors())
            return RefusalError("limit", f"the keeper's daemon cannot open {lock_path}: {error.strerror}")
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
