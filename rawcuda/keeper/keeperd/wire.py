"""What the daemon and its clients agree on. docs/keeper-protocol.md describes it."""

from __future__ import annotations

import json
import os
import socket
import struct
from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

VERSION = 1
MOST_MESSAGE_BYTES = 1 << 16
MOST_DESCRIPTORS = 2
LONGEST_NAME = 255
LONGEST_DTYPE = 1 << 14

Message: TypeAlias = dict[str, Any]


class RefusalError(Exception):
    """A reply that says no. Its `code` is for programs, and its text for people."""

    def __init__(self, code: str, text: str) -> None:
        super().__init__(text)
        self.code = code

    def as_message(self) -> Message:
        return {"error": self.code, "message": str(self)}


class Channel(socket.socket):
    """Packets keep their bounds, so there is no framing, and no half of a message to wait for."""

    def __init__(self) -> None:
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET)

    def __del__(self) -> None:
        self.close()  # one is meant to last until exit, which is no cause for a ResourceWarning


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def send(channel: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
    channel.sendmsg([encode(message)], rights, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket, descriptors: list[int]) -> Message:
    """The next message. Its descriptors are added to the list even if this raises, for the caller to close.

    One that this process has no room for is lost, so callers count them.
    """
    room = socket.CMSG_LEN(4 * MOST_DESCRIPTORS)
    data, rights, flags, _ = channel.recvmsg(MOST_MESSAGE_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    for *_, numbers in rights:
        descriptors += array("i", numbers)
    if not data:
        raise ConnectionResetError("the other end has closed")
    if flags & socket.MSG_TRUNC:
        raise RefusalError("malformed", f"a message has at most {MOST_MESSAGE_BYTES:,} bytes")
    return decode(data)


def decode(data: bytes) -> Message:
    try:
        message = json.loads(data.decode())
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise RefusalError("malformed", "a message is one JSON object, in UTF-8")
    return message


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def peer_user(channel: socket.socket) -> int:
    _process, user, _group = struct.unpack(
        "iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return int(user)
