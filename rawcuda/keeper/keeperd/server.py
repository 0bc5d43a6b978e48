"""The daemon's event loop. No call here blocks on a client, so no client can delay another."""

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
from .ranges import RangeLocks
from .requests import Reply, Request, descriptor_limit_text
from .store import ClientSession, Store
from .wire import RefusalError

MAX_CLIENTS = 1024
_TICK_SECONDS = 1.0


class Server:
    """Accepts clients and answers their requests, until it is stopped or has been idle for long enough."""

    def __init__(self, path: Path, quota_bytes: int | None, linger_seconds: float) -> None:
        """Listen on the path. Raise BlockingIOError if another daemon has it."""
        self._linger_seconds = linger_seconds
        self._selector = selectors.DefaultSelector()
        self._endpoint = Endpoint(path, self._selector)
        self._store = Store(self._endpoint.ranges, quota_bytes)
        self._clients: dict[socket.socket, ClientSession] = {}
        self._spare_descriptor = os.open(os.devnull, os.O_RDONLY)
        self._exit_reason: RefusalError | None = None

    def run(self) -> None:
        """Serve until there is a reason to exit, and then send that reason to every client."""
        last_needed = last_checked = time.monotonic()
        while self._exit_reason is None:
            events = self._selector.select(min(_TICK_SECONDS, self._linger_seconds))
            for key, _ in events:
                if key.data is None:  # Only the listening sockets are registered without data.
                    self._accept(cast(socket.socket, key.fileobj))
                elif self._exit_reason is None:
                    self._serve(key.data)
            now = time.monotonic()
            if self._store.entries or events:
                last_needed = now
            elif now - last_needed >= self._linger_seconds:
                self._exit_reason = RefusalError("idle", "had nothing to keep")
            if not events or now - last_checked >= _TICK_SECONDS:
                last_checked = now
                self._check_endpoint()
        self._endpoint.close()
        for channel in list(self._clients):
            _refuse_and_close(channel, self._exit_reason)

    def _check_endpoint(self) -> None:
        if self._endpoint.was_removed_by_user():
            self._exit_reason = RefusalError("stopped", "ended because its directory was removed")
        else:
            with contextlib.suppress(OSError):  # The entries stay, and the next tick tries again.
                self._endpoint.restore()

    def _accept(self, listener: socket.socket) -> None:
        # Closing the spare lets us accept even at the descriptor limit, and tell the client about that limit.
        os.close(self._spare_descriptor)
        try:
            channel, _ = listener.accept()
            channel.setblocking(False)
            self._check_endpoint()  # A new client needs the lock file.
            if refusal := self._exit_reason or self._add_client(channel):
                _refuse_and_close(channel, refusal)
        except OSError:
            pass  # The client has disconnected already.
        finally:
            self._spare_descriptor = os.open(os.devnull, os.O_RDONLY)

    def _add_client(self, channel: socket.socket) -> RefusalError | None:
        """Start a session for a new connection, or return the reason why it cannot have one."""
        if wire.peer_user(channel) != os.geteuid():
            return RefusalError("forbidden", "this keeper belongs to another user")
        if len(self._clients) >= MAX_CLIENTS:
            return RefusalError("limit", f"the keeper has {MAX_CLIENTS:,} clients, its limit")
        lock_path = self._endpoint.lock_path
        try:
            with lock_path.open():  # This extra descriptor proves that the spare can be opened again.
                self._clients[channel] = ClientSession(RangeLocks(lock_path))
        except OSError as error:
            if error.errno == errno.EMFILE:
                return RefusalError("limit", descriptor_limit_text())
            return RefusalError("limit", f"the keeper's daemon cannot open {lock_path}: {error.strerror}")
        self._selector.register(channel, selectors.EVENT_READ, channel)
        return None

    def _serve(self, channel: socket.socket) -> None:
        """Read one request from a client and reply to it."""
        descriptors: list[int] = []
        try:
            if reply := self._answer(channel, descriptors):
                wire.send(channel, *reply)
        except OSError:  # The client has gone, or has left so many replies unread that no more fit.
            self._store.end_session(self._clients.pop(channel))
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
                self._exit_reason = RefusalError("stopped", "was stopped")
        except RefusalError as refusal:
            reply = Reply(refusal.as_message())
        if reply and type(request_id := message.get("id")) is int:
            reply.message["id"] = request_id
        return reply


def _refuse_and_close(channel: socket.socket, refusal: RefusalError) -> None:
    with channel, contextlib.suppress(OSError):
        wire.send(channel, refusal.as_message())
        # Closing with a request unread would reset the connection, and the client would miss the reason.
        channel.shutdown(socket.SHUT_RD)
        while channel.recv(1):
            pass
