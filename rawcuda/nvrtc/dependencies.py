"""The files that a compiled result depends on, and a quick test of whether they have changed."""

from __future__ import annotations

import hashlib
import json
import os
import site
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

# A stamp is a file's size, times and inode. A file whose stamp is the same has not changed, unless it changed
# twice within one tick of its file system's clock. So a file that changed recently gets no stamp.
_Stamp: TypeAlias = list[int] | None
_MAX_TICK_NS = 2 * 10**9
_VARIABLES_THAT_FIND_NVRTC = "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "LD_LIBRARY_PATH"


class Dependencies(NamedTuple):
    """The state of the file system for which a compiled result is right. It can be stored as JSON."""

    # This is JSON text with the path, size and time of NVRTC and of each of CUDA's headers that was included.
    toolkit: str
    # These are the path, the stamp and the digest of each other header.
    headers: list[tuple[str, _Stamp, str]]
    # These are folders, their stamps, and the names that would shadow a header if they appeared there.
    shadows: list[tuple[str, _Stamp, list[str]]]

    def are_unchanged(self) -> bool:
        """Return whether compiling again would read the same files, with the same content."""
        try:
            return (
                _toolkit_is_unchanged(self.toolkit)
                and all(_has_stamp(path, stamp) or _digest(path) == sha for path, stamp, sha in self.headers)
                and all(
                    _has_stamp(folder, stamp) or not any(os.access(f"{folder}/{n}", os.F_OK) for n in names)
                    for folder, stamp, names in self.shadows
                )
            )
        except OSError:
            return False


def find_dependencies(
    headers: Collection[str],
    search_folders: Sequence[str],
    toolkit_folders: Sequence[str],
    library: str,
    started_ns: int,
) -> Dependencies | None:
    """Describe what a compilation that began at `started_ns` has read.

    Return None if a header changed meanwhile, because the compiler may then have seen either version.
    """
    paths = set(map(Path, headers))
    in_toolkit = {path for path in paths if any(map(path.is_relative_to, toolkit_folders))}
    own = paths - in_toolkit
    # A header is looked for beside the file that includes it, and then in the folders of the include path.
    folders = {*map(Path, search_folders), *(path.parent for path in own)}
    absent = defaultdict(set)
    for name in set(_include_names(paths, [*search_folders, *toolkit_folders])):
        for folder in folders:
            if missing := _first_missing(folder, name):
                absent[missing.parent].add(missing.name)
            elif (folder / name).is_file() and folder / name not in in_toolkit:
                own.add(folder / name)  # It may have appeared after the compiler looked for it.
    try:
        digests = {path: _digest(path) for path in own if path.is_file()}
        if len(digests) < len(own) or any(started_ns <= p.stat().st_ctime_ns <= time.time_ns() for p in own):
            return None
        return Dependencies(
            _describe_toolkit([library, *sorted(map(str, in_toolkit))]),
            [(str(path), _settled_stamp(path, started_ns), digest) for path, digest in digests.items()],
            [(str(path), _settled_stamp(path, started_ns), sorted(names)) for path, names in absent.items()],
        )
    except OSError:
        return None


@cache
def describe_installation() -> str:
    """Return what decides which NVRTC and which of CUDA's headers this process would find.

    It stands for the compiler's version in a cache key, since asking NVRTC would mean loading it. An entry
    has demangled names, so the demangler's version counts too.
    """
    packages = [
        name
        for folder in [*site.getsitepackages(), site.getusersitepackages()]
        if os.access(folder, os.R_OK)
        for name in os.listdir(folder)  # noqa: PTH208 (Path objects would take several times as long.)
        if name.startswith(("cuda_", "nvidia_cuda_", "demangle-"))
    ]
    return repr((sys.prefix, sorted(packages), [*map(os.environ.get, _VARIABLES_THAT_FIND_NVRTC)]))


def _include_names(headers: Collection[Path], folders: Sequence[str]) -> Iterator[Path]:
    """Yield each name by which an `#include` could have found one of the headers in one of the folders."""
    for header in headers:
        for folder in folders:
            if header.is_relative_to(folder):
                yield header.relative_to(folder)


def _first_missing(folder: Path, name: Path) -> Path | None:
    """Return the first step of `folder / name` that does not exist. One such step covers many headers."""
    for part in name.parts:
        if not os.access(folder := folder / part, os.F_OK):
            return folder
    return None


def _describe_toolkit(paths: Sequence[str]) -> str:
    # An inode and a change time would differ between containers that were started from one image.
    return json.dumps([(path, *_stamp(path)[:2]) for path in paths])


@cache
def _toolkit_is_unchanged(description: str) -> bool:
    """Check the toolkit once in each process. One of its headers can include hundreds of others."""
    return description == _describe_toolkit([path for path, *_ in json.loads(description)])


def _stamp(path: str | Path) -> list[int]:
    status = os.stat(path)  # noqa: PTH116
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _settled_stamp(path: Path, started_ns: int) -> _Stamp:
    """Return the stamp of a file or folder that exists, and did not change just before a compilation."""
    stamp = _stamp(path) if os.access(path, os.F_OK) else None
    return stamp if stamp and max(stamp[1:3]) < started_ns - _MAX_TICK_NS else None


def _has_stamp(path: str, stamp: _Stamp) -> bool:
    return stamp is not None and _stamp(path) == stamp


def _digest(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return hashlib.sha256(file.readall()).hexdigest()
