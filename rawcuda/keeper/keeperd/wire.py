"""The limits and the encoding of messages, for the daemon and its clients. See docs/keeper-protocol.md."""

from __future__ import annotations

import json
import os
import socket
import struct
from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

VERSION = 2
MAX_MESSAGE_BYTES = 1 << 16
MAX_DESCRIPTORS = 2
MAX_NAME_LENGTH = 255
MAX_DTYPE_LENGTH = 1 << 14

Message: TypeAlias = dict[str, Any]


class RefusalError(Exception):
    """A request that the daemon refuses. Clients act on its `code`, and show its text to the user."""

    def __init__(self, code: str, text: str) -> None:
        super().__init__(text)
        self.code = code

    def as_message(self) -> Message:
        return {"error": self.code, "message": str(self)}


class Channel(socket.socket):
    """A Unix packet socket. Each packet is one whole message, so a reader never waits for the rest of one."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Make a new socket, or take over the descriptor of an existing one."""
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, descriptor)

    def __del__(self) -> None:
        self.close()  # A connection is meant to stay open until exit, so Python should not warn about it.


def hello(process: int) -> Message:
    """Return the fields of a greeting that a daemon of either version accepts."""
    return {"version": 1, "newest_version": VERSION, "process": process}


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def send(channel: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    """Send one message with copies of the descriptors, which the caller must still close."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
    channel.sendmsg([encode(message)], rights, socket.MSG_NOSIGNAL)


def receive(
    channel: socket.socket,
    descriptors: list[int],
    *,
    peek: bool = False,
    max_descriptors: int = MAX_DESCRIPTORS,
) -> Message:
    """Return the next message, and append its descriptors to the list, which the caller must close.

    They are appended even if this raises. Linux drops those beyond the process's limit, so the caller must
    also count them. Raise ConnectionResetError at the end of the connection, and RefusalError for a packet
    that is not a valid message. With `peek`, the packet stays in the socket.
    """
    options = socket.MSG_CMSG_CLOEXEC | (socket.MSG_PEEK if peek else 0)
    data, rights, flags, _ = channel.recvmsg(MAX_MESSAGE_BYTES, socket.CMSG_LEN(4 * max_descriptors), options)
    for *_, numbers in rights:
        descriptors += array("i", numbers)
    if not data:
        raise ConnectionResetError("the other end has closed")
    if flags & socket.MSG_TRUNC:
        raise RefusalError("malformed", f"a message may have at most {MAX_MESSAGE_BYTES:,} bytes")
    return decode(data)


def decode(data: bytes) -> Message:
    try:
        message = json.loads(data.decode())
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise RefusalError("malformed", "a message must be one JSON object, in UTF-8")
    return message


def take_all(descriptors: list[int]) -> list[int]:
    """Move the descriptors to a new list, so that the owner of the old one does not close them."""
    taken, descriptors[:] = descriptors[:], []
    return taken


def close_all(descriptors: list[int]) -> None:
    """Close the descriptors and empty the list, so that a second call does nothing."""
    while descriptors:
        os.close(descriptors.pop())


def peer_user(channel: socket.socket) -> int:
    """Return the user id of the process at the other end."""
    _process, user, _group = struct.unpack(
        "iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return int(user)
