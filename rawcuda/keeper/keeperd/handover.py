"""Passes the state from a running daemon to its successor, for `rawcuda keep restart`.

The old daemon serves nobody while it sends its state. The successor forks a standby, and only then
acknowledges the end of the state. The old daemon and its standby answer with `GO_AHEAD`, and exit. So at any
moment one pair of processes has everything, and the new pair does nothing until the old one has retired.
"""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

from . import standby, wire
from .state import FORMAT, ClientSession, State
from .wire import Message, RefusalError

_REPLY_TIMEOUT_SECONDS = 30.0


def connect(path: Path) -> tuple[wire.Channel, Message]:
    """Connect to the running daemon, and return the socket and its reply to `hello`."""
    channel = wire.Channel()
    channel.settimeout(_REPLY_TIMEOUT_SECONDS)
    channel.connect(os.fspath(path))
    if wire.peer_user(channel) != os.geteuid():
        raise RefusalError("forbidden", "this keeper belongs to another user")
    return channel, ask(channel, {"op": "hello", **wire.hello(os.getpid())})


def ask(channel: socket.socket, request: Message, received: list[int] | None = None) -> Message:
    """Send a request and return the reply. Its descriptors are closed unless `received` is given."""
    unwanted: list[int] = []
    wire.send(channel, request)
    reply = wire.receive(channel, unwanted if received is None else received)
    wire.close_all(unwanted)
    if "error" in reply:
        raise RefusalError(reply["error"], reply["message"])
    return reply


def give_state(state: State, successor: ClientSession) -> bool:
    """Send the whole state. Return whether the successor has it, and is ready to take over."""
    successor.channel.settimeout(standby.ACKNOWLEDGEMENT_TIMEOUT_SECONDS)
    try:
        for change, descriptors in (*state.as_changes(without=successor), ({"change": "end"}, [])):
            standby.send_change(successor.channel, change, descriptors)
    except OSError:
        return False
    return True


def take_state(path: Path, channel: socket.socket) -> State:
    """Receive a daemon's state. That daemon then waits for `confirm`."""
    wire.send(channel, {"op": "handover", "format": FORMAT})
    state, descriptors = State(path), list[int]()
    while (change := standby.receive_change(channel, descriptors))["change"] != "end":
        state.apply(change, descriptors)
        channel.send(standby.ACKNOWLEDGEMENT, socket.MSG_NOSIGNAL)
    channel.settimeout(None)  # To give up on the daemon's decision could lose everything.
    return state


def confirm(channel: socket.socket) -> bool:
    """Tell the old daemon that we are ready, and return whether it has retired.

    If the successor is killed, its standby calls this again, and gets the same answer.
    """
    with contextlib.suppress(OSError):
        channel.send(standby.ACKNOWLEDGEMENT, socket.MSG_NOSIGNAL)
    return has_retired(channel)


def has_retired(channel: socket.socket) -> bool:
    """Wait for the old daemon's decision, and leave it in the socket for our other processes to read."""
    while True:
        try:
            return wire.receive(channel, [], peek=True) == standby.GO_AHEAD
        except ConnectionResetError as error:
            # Linux reports once that the peer left a message unread. What the peer sent can still be read.
            if error.errno is None:
                return False
        except OSError:
            return False
