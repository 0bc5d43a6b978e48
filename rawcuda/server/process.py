"""Runs the server as a process: it sets up the pipes, handles Ctrl-C, and exits with the client."""

from __future__ import annotations

import contextlib
import io
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any

import rawcuda
from rawcuda.server import framing, rpc
from rawcuda.server.session import Session

_PIPE_BYTES = 1 << 20
_SPIN_SECONDS = 0.002
_POLL_INTERVAL_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 5


def serve(open_context: Callable[[], rawcuda.Context]) -> None:
    """Answer requests on standard input until it ends."""
    if sys.__stdin__ is None or sys.__stdout__ is None:
        raise rawcuda.ArgumentError("standard input and output must both be open to serve requests")
    requests, replies = _take_over_pipes()
    threading.Thread(target=_exit_with_client, args=(os.getppid(), replies.fileno()), daemon=True).start()
    interrupts, session = _InterruptHandler(), Session(open_context)
    signal.signal(signal.SIGINT, interrupts.on_signal)
    with requests, replies:
        converse(session, requests, replies, interrupts.run_interruptibly)
    try:
        if session.has_context:
            # Launches may still be writing kept entries.
            session.call("synchronize", {"timeout": _EXIT_TIMEOUT_SECONDS})
    except rawcuda.WaitTimeoutError:
        os._exit(0)  # A normal exit could wait for ever for that kernel.
    except rawcuda.Error:
        pass  # The client has gone, so there is nobody to tell.


def converse(session: Session, requests: IO[bytes], replies: IO[bytes], guard: rpc.Guard) -> None:
    """Read each request and write its reply, until the requests end."""
    while True:
        try:
            reply = rpc.answer(session, framing.read(requests), guard)
        except framing.ProtocolError as error:
            reply = rpc.error_reply(error)
        except EOFError:
            return
        if reply:
            framing.write(replies, reply)


class _InterruptHandler:
    """Handles SIGINT, which the server gets too when the user presses Ctrl-C in the client's terminal.

    It interrupts a running method. At any other time it is ignored, so that no message is left half sent.
    """

    _is_interruptible = False

    def run_interruptibly(self, method: Callable[[], Any]) -> Any:
        self._is_interruptible = True
        try:
            return method()
        finally:
            self._is_interruptible = False

    def on_signal(self, *_details: object) -> None:
        if self._is_interruptible:
            self._is_interruptible = False
            raise KeyboardInterrupt


class _SpinningReader(io.FileIO):
    """A pipe that polls briefly before it blocks, since waking up can take longer than a request does."""

    def readinto(self, buffer: Any, /) -> int:
        deadline = time.perf_counter() + _SPIN_SECONDS
        while (
            sys.platform != "win32"
            and not select.select([self], [], [], 0)[0]
            and time.perf_counter() < deadline
        ):
            pass
        return super().readinto(buffer) or 0


def _take_over_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Return private copies of standard input and output, for requests and replies.

    Standard output is then redirected to standard error, so that a kernel's printf cannot corrupt a reply.
    """
    sys.stdout.flush()
    requests, replies = io.BufferedReader(_SpinningReader(os.dup(0))), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if sys.platform == "linux":
        import fcntl

        for pipe in (requests, replies):
            with contextlib.suppress(OSError):  # This fails for a file or a terminal.
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return requests, replies


def _exit_with_client(parent: int, replies: int) -> None:
    """End the process when its parent ends, or when the replies have no reader any more.

    The second test is needed when the parent is a shell between us and the client. This runs on its own
    thread, since the main thread may be waiting for a kernel that never ends.
    """
    readers = select.poll() if hasattr(select, "poll") else None
    if readers:
        readers.register(replies, 0)
    while os.getppid() == parent:
        # POLLNVAL only means that we have closed the pipe ourselves, on the way to a normal exit.
        if readers and any(event & ~select.POLLNVAL for _, event in readers.poll(0)):
            break
        time.sleep(_POLL_INTERVAL_SECONDS)
    os._exit(0)
