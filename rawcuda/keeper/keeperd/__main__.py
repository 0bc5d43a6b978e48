"""`python -m keeperd SOCKET [--replace]` starts the daemon and its standby in the background.

The command returns once the daemon is listening, or at once if another daemon has locked that socket. With
--replace, the new daemon takes over from the one that is running, and the command returns after that.
"""

from __future__ import annotations

import os
import re
import resource
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from . import handover, standby, upgrade
from .endpoint import Endpoint
from .server import Server
from .state import State
from .wire import RefusalError


def main() -> None:
    path, replaces = Path(sys.argv[1]), "--replace" in sys.argv[2:]
    quota = _setting("RAWCUDA_KEEPER_QUOTA", r"[0-9]{1,15}", "a whole number of bytes")
    linger = _setting(
        "RAWCUDA_KEEPER_LINGER", r"(?=.*[1-9])[0-9]{1,9}(\.[0-9]*)?", "a positive number of seconds"
    )
    # Every entry and every client takes file descriptors.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    os.umask(0o077)
    try:
        state, predecessor = _take_over(path) if replaces else (State(path, Endpoint.open(path)), None)
    except BlockingIOError:  # Another daemon has the lock, and the client will connect to that one.
        return
    except (OSError, RefusalError) as error:
        action = "take over from the daemon at" if replaces else "listen on"
        sys.exit(f"cannot {action} {path}: {getattr(error, 'strerror', None) or error}")
    if quota:
        state.settings.quota_bytes = int(quota)
    if linger:
        state.settings.linger_seconds = float(linger)

    # Our copy of the socket would keep the old daemon waiting for a successor that has been killed.
    signal.signal(signal.SIGCHLD, _give_up)
    if os.fork():
        if predecessor and not handover.has_retired(predecessor):
            _give_up()
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # The client waits for the parent to exit and for its pipes to close, so the child lets go of those.
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.close(null)
    _serve(state, predecessor)


def _give_up(*_signal_details: object) -> NoReturn:
    """Report that the start has failed, and exit. SystemExit would be lost if a finalizer were running."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.write(2, b"one of the keeper's processes ended during the start. No entry is lost; try again\n")
    os._exit(1)


def _setting(name: str, pattern: str, wanted: str) -> str | None:
    """Return an environment variable, or None if it is empty. Exit if it does not match the pattern."""
    text = os.environ.get(name, "").strip()
    if text and not re.fullmatch(pattern, text):
        sys.exit(f"{name} takes {wanted}, got {text!r:.60}")
    return text or None


def _take_over(path: Path) -> tuple[State, socket.socket | None]:
    """Return the running daemon's state, and the socket on which it will retire if it has not done so yet."""
    channel, greeting = handover.connect(path)
    if greeting["version"] > 1:
        return handover.take_state(path, channel), channel
    with channel:
        return upgrade.take_entries(path, channel, greeting["process"]), None


def _serve(state: State, predecessor: socket.socket | None) -> NoReturn:
    """Be the daemon. Each fork of it comes back to this loop as a standby, and may become the daemon."""
    while True:
        server = Server(state, predecessor)
        signal.signal(signal.SIGTERM, server.stop)
        link = server.run()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if link is None or not standby.follow(link, state):
            os._exit(0)
        predecessor = server.predecessor


if __name__ == "__main__":
    main()
