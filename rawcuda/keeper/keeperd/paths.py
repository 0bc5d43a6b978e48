"""Where clients find the daemon. Both sides use these functions."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path


def default_directory() -> Path:
    # TMPDIR and XDG_RUNTIME_DIR are not used, since they differ between a user's shell, notebook and jobs.
    return Path(f"/tmp/rawcuda-{os.geteuid()}")


def lock_path(socket_path: Path) -> Path:
    return Path(f"{socket_path}.lock")


def is_private(status: os.stat_result) -> bool:
    """Return whether a file belongs to this user and is closed to all others."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def abstract_address(path: Path) -> str:
    """Return the daemon's second address, which is in Linux's abstract namespace and so has no file.

    A client that finds the socket file deleted connects here, and does not start a second daemon.
    """
    # The inode tells apart containers that share a network namespace but have separate file systems.
    above = path.parent.parent.stat()
    identity = os.geteuid(), above.st_dev, above.st_ino, path.parent.name, path.name
    return f"\0rawcuda-keeper-{hashlib.sha256(ascii(identity).encode()).hexdigest()}"
