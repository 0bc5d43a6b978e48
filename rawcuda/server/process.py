"""The server as a process: its pipes, its signals and its end."""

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
_LOOK_SECONDS = 0.1
_PATIENCE_AT_THE_END_SECONDS = 5


def serve(open_context: Callable[[], rawcuda.Context]) -> None:
    if sys.__stdin__ is None or sys.__stdout__ is None:
        raise rawcuda.ArgumentError("standard input and output must both be open to serve requests")
    requests, replies = _private_pipes()
    threading.Thread(target=_end_with_parent, args=(os.getppid(), replies.fileno()), daemon=True).start()
    interruption, session = _Interruption(), Session(open_context)
    signal.signal(signal.SIGINT, interruption.on_signal)
    with requests, replies:
        converse(session, requests, replies, interruption.allowed)
    try:
        if "ctx" in vars(session):
            # Launches may still be writing kept entries.
            session.call("synchronize", {"timeout": _PATIENCE_AT_THE_END_SECONDS})
    except rawcuda.WaitTimeoutError:
        os._exit(0)  # an orderly exit could wait for that kernel
    except rawcuda.Error:
        pass  # the client has been told, or has not asked


def converse(
    session: Session, requests: IO[bytes], replies: IO[bytes], guard: Callable[[Callable[[], Any]], Any]
) -> None:
    while True:
        try:
            reply = rpc.answer(session, framing.read(requests), guard)
        except framing.ProtocolError as error:
            reply = rpc.refusal(error)
        except EOFError:
            return
        if reply:
            framing.write(replies, reply)


class _Interruption:
    """Ctrl-C at the client's terminal reaches the server too. It ends a method, but never tears a message."""

    _is_allowed = False

    def allowed(self, method: Callable[[], Any]) -> Any:
        self._is_allowed = True
        try:
            return method()
        finally:
            self._is_allowed = False

    def on_signal(self, *_details: object) -> None:
        if self._is_allowed:
            self._is_allowed = False
            raise KeyboardInterrupt


class _EagerPipe(io.FileIO):
    """It spins for a moment before it sleeps, since waking can cost more than a request does."""

    def readinto(self, buffer: Any, /) -> int:
        deadline = time.perf_counter() + _SPIN_SECONDS
        while (
            sys.platform != "win32"
            and not select.select([self], [], [], 0)[0]
            and time.perf_counter() < deadline
        ):
            pass
        return super().readinto(buffer) or 0


def _private_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Standard output becomes standard error, so that a kernel's printf cannot reach the client's pipe."""
    sys.stdout.flush()
    requests, replies = io.BufferedReader(_EagerPipe(os.dup(0))), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if sys.platform == "linux":
        import fcntl

        for pipe in (requests, replies):
            with contextlib.suppress(OSError):  # it is a file or a terminal
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return requests, replies


def _end_with_parent(parent: int, replies: int) -> None:
    """Or with the last reader of the replies, in case a shell stands between.

    The main thread may be stuck.
    """
    readers = select.poll() if hasattr(select, "poll") else None
    if readers:
        readers.register(replies, 0)
    while os.getppid() == parent and not (
        readers and any(event & ~select.POLLNVAL for _, event in readers.poll(0))
    ):
        time.sleep(_LOOK_SECONDS)
    os._exit(0)
