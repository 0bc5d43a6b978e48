"""The daemon's event loop. No call here blocks on a client, so no client can delay another.

A request stays in its client's socket until it has been answered. If the daemon is killed before that, the
standby finds the request there, and knows from its last change whether it has been carried out already.
"""

from __future__ import annotations

import contextlib
import errno
import os
import selectors
import socket
import time
from typing import cast

from . import handover, wire
from .requests import Reply, Request, descriptor_limit_text
from .standby import GO_AHEAD, Standby
from .state import ClientSession, State
from .wire import Message, RefusalError

MAX_CLIENTS = 1024
_TICK_SECONDS = 1.0


class Server:
    """Accepts clients and answers their requests, until it is stopped, replaced or idle for long enough."""

    def __init__(self, state: State, predecessor: socket.socket | None = None) -> None:
        """`predecessor` is the socket of a daemon that has given us its state, and has yet to retire."""
        self.predecessor = predecessor
        self._state, self._standby = state, Standby()
        self._exit_reason: RefusalError | None = None
        self._has_retired = False

    def run(self) -> socket.socket | None:
        """Serve until there is a reason to exit, and return None.

        This forks a standby whenever there is none. In that new process it returns the link to this one.
        """
        while True:
            if link := self._standby.fork():
                return link
            if self.predecessor:
                if not handover.confirm(self.predecessor):
                    self._standby.kill()
                    return None
                self.predecessor.close()
                self.predecessor = None
            self._serve_while_standby_lives()
            if self._has_retired:
                return None
            if self._exit_reason:
                self._shut_down(self._exit_reason)
                return None

    def stop(self, *_signal_details: object) -> None:
        """Have the daemon and its standby exit within a tick, discarding every entry."""
        self._exit_reason = RefusalError("stopped", "was stopped")

    def _serve_while_standby_lives(self) -> None:
        """Serve until the standby is lost or there is a reason to exit. With no standby, serve one tick."""
        state, link = self._state, self._standby.link
        self._spare_descriptor = os.open(os.devnull, os.O_RDONLY)
        self._selector = selectors.DefaultSelector()
        for channel in filter(None, [link, *state.endpoint.listeners]):
            self._selector.register(channel, selectors.EVENT_READ)
        for client in state.clients.values():
            self._selector.register(client.channel, selectors.EVENT_READ, client)
        self._resume()
        started = last_checked = time.monotonic()
        while not self._must_pause(link) and (link or time.monotonic() - started < _TICK_SECONDS):
            events = self._selector.select(min(_TICK_SECONDS, state.settings.linger_seconds))
            for key, _ in events:
                if self._must_pause(link):
                    break
                if key.fileobj is link:  # A standby says nothing unasked, so it has been killed.
                    self._standby.kill()
                elif key.data:
                    self._serve(key.data)
                else:
                    self._accept(cast(socket.socket, key.fileobj))
            now = time.monotonic()
            if state.entries or events:
                state.last_needed = now
            elif now - state.last_needed >= state.settings.linger_seconds:
                self._exit_reason = RefusalError("idle", "had nothing to keep")
            if not self._must_pause(link) and (not events or now - last_checked >= _TICK_SECONDS):
                last_checked = now
                self._check_endpoint()
        self._selector.close()
        os.close(self._spare_descriptor)

    def _must_pause(self, link: socket.socket | None) -> bool:
        return bool(self._exit_reason) or self._has_retired or self._standby.link is not link

    def _resume(self) -> None:
        """Finish what a killed daemon was doing, before any other client can change the state."""
        self._state.update_locks()
        change = self._state.last_change
        if client := self._state.clients.get(change.get("client", 0)):
            if change["change"] == "handover":
                self._remove_client(client)
            else:
                self._serve(client, change)

    def _commit(self, change: Message, descriptors: list[int] | None = None) -> None:
        """Make a change, first in the standby and then here."""
        self._standby.send(change, descriptors or ())
        self._state.apply(change, descriptors or [])
        self._state.update_locks()

    def _check_endpoint(self) -> None:
        endpoint = self._state.endpoint
        if endpoint.was_removed_by_user():
            self._exit_reason = RefusalError("stopped", "ended because its directory was removed")
        elif endpoint.is_intact():
            with contextlib.suppress(OSError):
                endpoint.touch()
        else:
            self._selector.unregister(endpoint.listeners[-1])
            with contextlib.suppress(OSError):  # The entries stay, and the next tick tries again.
                endpoint.restore()
            self._selector.register(endpoint.listeners[-1], selectors.EVENT_READ)
            self._standby.send(*endpoint.as_change())

    def _accept(self, listener: socket.socket) -> None:
        # Closing the spare lets us accept even at the descriptor limit, and tell the client about that limit.
        os.close(self._spare_descriptor)
        try:
            channel, _ = listener.accept()
            channel.setblocking(False)
            self._check_endpoint()  # A new client needs the lock file.
            if refusal := self._exit_reason or self._add_client(channel):
                _refuse(channel, refusal)
                channel.close()
        except OSError:
            pass  # The client has disconnected already.
        finally:
            self._spare_descriptor = os.open(os.devnull, os.O_RDONLY)

    def _add_client(self, channel: socket.socket) -> RefusalError | None:
        """Start a session for a new connection, or return the reason why it cannot have one."""
        state = self._state
        if wire.peer_user(channel) != os.geteuid():
            return RefusalError("forbidden", "this keeper belongs to another user")
        if len(state.clients) >= MAX_CLIENTS:
            return RefusalError("limit", f"the keeper has {MAX_CLIENTS:,} clients, its limit")
        lock_path, number = state.endpoint.lock_path, state.next_client
        try:
            with lock_path.open():  # This extra descriptor proves that the spare can be opened again.
                range_locks = os.open(lock_path, os.O_RDONLY)
        except OSError as error:
            if error.errno == errno.EMFILE:
                return RefusalError("limit", descriptor_limit_text())
            return RefusalError("limit", f"the keeper's daemon cannot open {lock_path}: {error.strerror}")
        self._commit({"change": "join", "client": number}, [channel.detach(), range_locks])
        client = state.clients[number]
        self._selector.register(client.channel, selectors.EVENT_READ, client)
        return None

    def _remove_client(self, client: ClientSession) -> None:
        self._selector.unregister(client.channel)
        self._commit({"change": "leave", "client": client.number})

    def _serve(self, client: ClientSession, last_change: Message | None = None) -> None:
        """Answer a client's next request, if it has sent one. `last_change` may be that request's."""
        descriptors: list[int] = []
        try:
            reply, request = self._answer(client, descriptors, last_change)
            if request and request.stops_daemon:
                self._standby.kill()
                self.stop()
            if reply:
                wire.send(client.channel, *reply)
            client.channel.recv(1)  # This takes the whole request out of the socket.
            if request and request.hands_over:
                self._hand_over(client)
        except _NoRequestError:
            pass
        except Exception:
            # The client has gone, or has left so many replies unread that no more fit. If a fault of ours
            # ended the daemon here instead, the same request would end each standby in turn.
            self._remove_client(client)
        finally:
            wire.close_all(descriptors)

    def _answer(
        self, client: ClientSession, descriptors: list[int], last_change: Message | None
    ) -> tuple[Reply | None, Request | None]:
        message: Message = {}
        request = None
        try:
            try:
                message = wire.receive(client.channel, descriptors, peek=True)
            except BlockingIOError:
                raise _NoRequestError from None
            request = Request(self._state, self._commit, client, message, descriptors)
            reply = request.answer(last_change, self._standby.process)
        except RefusalError as refusal:
            self._commit({"change": "refusal", "client": client.number})
            reply = Reply(refusal.as_message())
        if reply and type(request_id := message.get("id")) is int:
            reply.message["id"] = request_id
        return reply, request

    def _hand_over(self, successor: ClientSession) -> None:
        if not handover.give_state(self._state, successor):
            self._remove_client(successor)
            return
        self._standby.send({"change": "retire", "client": successor.number})
        self._standby.kill()
        self._has_retired = True
        with contextlib.suppress(OSError):
            wire.send(successor.channel, GO_AHEAD)

    def _shut_down(self, reason: RefusalError) -> None:
        """End the standby, let another daemon have the socket, and tell every client why."""
        self._standby.kill()
        self._state.endpoint.remove_socket_file()
        self._state.endpoint.close()
        for client in self._state.clients.values():
            _refuse(client.channel, reason)
            client.channel.close()


class _NoRequestError(Exception):
    """A client's socket is empty."""


def _refuse(channel: socket.socket, refusal: RefusalError) -> None:
    """Send the reason why a connection is about to be closed."""
    with contextlib.suppress(OSError):
        wire.send(channel, refusal.as_message())
        # Closing with a request unread would reset the connection, and the client would miss the reason.
        channel.shutdown(socket.SHUT_RD)
        while channel.recv(1):
            pass
