"""The second process, which has a copy of the daemon's state and takes over if the daemon is killed.

The daemon sends each change to the standby, and waits for its acknowledgement, before it makes the change
itself. So whatever a client has been told, both processes know.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Sequence

from . import wire
from .state import State
from .wire import Message

# A process that takes longer to acknowledge a change is given up on. To free a large entry can take seconds.
ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 10.0
ACKNOWLEDGEMENT = b"."
GO_AHEAD: Message = {"go_ahead": True}
_MAX_DESCRIPTORS = 253  # This is the most that Linux passes in one message.


class Standby:
    """The daemon's handle on its standby. `process` is None while there is none."""

    def __init__(self) -> None:
        self.process: int | None = None
        self.link: socket.socket | None = None

    def fork(self) -> socket.socket | None:
        """Start a standby. Return its end of the link in the new process, and None in this one.

        If the system refuses, there is still no standby, and the caller can try again later.
        """
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            ours, theirs = map(cleanup.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
            process = os.fork()
            cleanup.pop_all()
            if not process:
                ours.close()
                return theirs
            theirs.close()
            ours.settimeout(ACKNOWLEDGEMENT_TIMEOUT_SECONDS)
            self.process, self.link = process, ours
        return None

    def send(self, change: Message, descriptors: Sequence[int] = ()) -> None:
        """Have the standby make a change. One that fails to is killed, since its state is now out of date."""
        if self.link:
            try:
                send_change(self.link, change, descriptors)
            except OSError:
                self.kill()

    def kill(self) -> None:
        """End the standby and wait until it has gone."""
        if self.process and self.link:
            os.kill(self.process, signal.SIGKILL)  # This comes first, because a closed link promotes it.
            os.waitpid(self.process, 0)
            self.link.close()
        self.process = self.link = None


def follow(link: socket.socket, state: State) -> bool:
    """Apply the daemon's changes until it has gone. Return whether this process has to take its place."""
    with link, contextlib.suppress(ConnectionError):
        while True:
            descriptors: list[int] = []
            change = receive_change(link, descriptors)
            if change["change"] == "retire":
                # The daemon sends this too, but it may be killed first.
                with contextlib.suppress(OSError):
                    wire.send(state.clients[change["client"]].channel, GO_AHEAD)
                return False
            state.apply(change, descriptors)
            link.send(ACKNOWLEDGEMENT, socket.MSG_NOSIGNAL)
    return True


def send_change(link: socket.socket, change: Message, descriptors: Sequence[int]) -> None:
    """Send a change and wait for its acknowledgement. Raise OSError if there is none."""
    wire.send(link, {**change, "descriptors": len(descriptors)}, descriptors)
    if link.recv(len(ACKNOWLEDGEMENT)) != ACKNOWLEDGEMENT:
        raise ConnectionResetError("the change was not acknowledged")


def receive_change(link: socket.socket, descriptors: list[int]) -> Message:
    """Return the next change. Raise RefusalError if it is a refusal, or if its descriptors do not fit."""
    change = wire.receive(link, descriptors, max_descriptors=_MAX_DESCRIPTORS)
    if "error" in change:
        raise wire.RefusalError(change["error"], change["message"])
    if "change" not in change:  # This is a repeated reply, from a standby that has just taken over.
        raise wire.RefusalError("busy", "it was killed meanwhile. No entry is lost; try again")
    if len(descriptors) != change["descriptors"]:
        raise wire.RefusalError("limit", "it has too many open files; raise `ulimit -Hn`")
    return change
