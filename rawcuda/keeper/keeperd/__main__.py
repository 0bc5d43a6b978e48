"""`python -m keeperd SOCKET` starts the daemon in the background.

The command returns once the daemon is listening, or at once if another daemon has locked that socket.
"""

from __future__ import annotations

import os
import re
import resource
import sys
from pathlib import Path

from .server import Server


def _setting(name: str, pattern: str, wanted: str) -> str | None:
    """Return an environment variable, or None if it is empty. Exit if it does not match the pattern."""
    text = os.environ.get(name, "").strip()
    if text and not re.fullmatch(pattern, text):
        sys.exit(f"{name} takes {wanted}, got {text!r:.60}")
    return text or None


def main() -> None:
    quota = _setting("RAWCUDA_KEEPER_QUOTA", r"[0-9]{1,15}", "a whole number of bytes")
    linger = _setting(
        "RAWCUDA_KEEPER_LINGER", r"(?=.*[1-9])[0-9]{1,9}(\.[0-9]*)?", "a positive number of seconds"
    )
    # Every entry and every client takes file descriptors.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    os.umask(0o077)
    try:
        server = Server(Path(sys.argv[1]), int(quota) if quota else None, float(linger or 60))
    except BlockingIOError:  # Another daemon has the lock, and the client will connect to that one.
        return
    except OSError as error:
        sys.exit(f"cannot listen on {sys.argv[1]}: {error.strerror}")
    # The client waits for the parent to exit and for its pipes to close, so the child lets go of those.
    if os.fork():
        os._exit(0)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.close(null)
    server.run()


if __name__ == "__main__":
    main()
