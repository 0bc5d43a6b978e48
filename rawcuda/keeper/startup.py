"""Chooses the path of the daemon's socket, and starts a daemon there."""

from __future__ import annotations

import contextlib
import os
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rawcuda.errors import ArgumentError, KeeperError
from rawcuda.keeper.keeperd import paths

_MAX_PATH_BYTES = 107  # This is all that sockaddr_un has room for.


def socket_path(given: str | os.PathLike[str] | None) -> Path:
    """Return the socket's absolute path, and create its directory if that is missing.

    Raise KeeperError if no socket can be there, or if other users have access to the directory.
    """
    if sys.platform != "linux":
        raise KeeperError(f"the keeper works only on Linux, and this is {sys.platform}")
    if not isinstance(given, str | os.PathLike | None):
        raise ArgumentError(f"the keeper's path must be a str or a Path, got {given!r:.60}")
    chosen = given or os.environ.get("RAWCUDA_KEEPER") or paths.default_directory() / "keeper"
    try:
        path = Path(chosen).expanduser().absolute()
        os.path.realpath(path)  # This refuses null characters, and those that no file name can have.
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise KeeperError(f"cannot use {chosen!r} as the keeper's socket: {error}") from None
    if len(bytes(path)) > _MAX_PATH_BYTES:
        raise KeeperError(
            f"a socket's path has at most {_MAX_PATH_BYTES} bytes, but {path} has {len(bytes(path))}; "
            "set RAWCUDA_KEEPER to a shorter one"
        )
    with os_errors(f"use {path.parent} for the keeper"):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder = path.parent.lstat()
        if not paths.is_private(folder):
            raise KeeperError(
                f"the keeper's directory must be private, but {path.parent} has mode "
                f"{stat.filemode(folder.st_mode)} and belongs to user {folder.st_uid}. "
                "Set RAWCUDA_KEEPER to a path in a directory of your own with mode 700"
            )
        if path.exists() and not path.is_socket():
            raise KeeperError(f"{path} exists, and is no socket; set RAWCUDA_KEEPER to another path")
    return path


def start_daemon(path: Path, *, replace: bool = False) -> None:
    """Start a daemon, and return once it is listening or has found that another one has the lock.

    With `replace`, it takes over from the one that is running.
    """
    with os_errors("start the keeper's daemon"):
        done = subprocess.run(
            # As a top-level package and without site-packages, it imports neither rawcuda nor NumPy.
            [sys.executable, "-P", "-S", "-m", "keeperd", path, *["--replace"] * replace],
            env=os.environ | {"PYTHONPATH": os.fspath(Path(__file__).parent)},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            start_new_session=True,
            check=False,
        )
    if done.returncode:
        raise KeeperError(f"cannot start the keeper's daemon: {os.fsdecode(done.stderr).strip()}")


@contextlib.contextmanager
def os_errors(purpose: str) -> Iterator[None]:
    """Turn an OSError in the block into a KeeperError that says "cannot" and the purpose."""
    try:
        yield
    except OSError as error:
        raise KeeperError(f"cannot {purpose}: {error.strerror or error}") from None
