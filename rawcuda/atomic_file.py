"""Writes a file so that its path has either the old content or all of the new."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rawcuda.errors import ArgumentError


def check_replaceable(path: Path) -> None:
    """Raise what `replacing` would, so that a command can refuse an output path before it does anything."""
    _scratch_folder(path).cleanup()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Give a new file to write, which takes the path's place only if the block raises nothing."""
    with _scratch_folder(path) as folder:
        target, draft = Path(os.path.realpath(path)), Path(folder, "draft")
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut could leave the new name on incomplete data.
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)


def _scratch_folder(path: Path) -> tempfile.TemporaryDirectory[str]:
    """Create a folder from which a file can be renamed to this path."""
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            name = str(path)
            raise ArgumentError(f"{name if name.isprintable() else repr(name)} is no regular file")
    try:
        return tempfile.TemporaryDirectory(dir=Path(os.path.realpath(path)).parent, prefix=".rawcuda-")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
