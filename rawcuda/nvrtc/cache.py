"""Keeps compiled code on disk, so that a later process need not load NVRTC.

An entry is one file, named for a digest of the request and of the installation. It has a header, JSON
metadata, the PTX and the cubin. Entries are replaced whole and have a checksum, so nothing needs a lock.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import struct
import time
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

from rawcuda.core.loading.loaded_module import CompilerReport
from rawcuda.nvrtc.dependencies import Dependencies, describe_installation
from rawcuda.nvrtc.request import Compiled, Request
from rawcuda.user_code import stack_level_of_user

# The format is part of the key too, so that two versions of rawcuda never overwrite each other's entries.
FORMAT = 1
MAX_BYTES = 1 << 30

_MAGIC = b"rawcuda\n"
# The header has the magic number, the format, and a checksum of the body. The body begins with the sizes of
# the metadata and the PTX.
_HEADER, _SIZES = struct.Struct("<8sII"), struct.Struct("<QQ")
# A key's first hexadecimal digit picks a subfolder, and each has an equal share of MAX_BYTES. A small entry
# counts as _MIN_ENTRY_BYTES, which bounds the number of files that a write has to look at.
_SUBFOLDERS, _MIN_ENTRY_BYTES = 16, 1 << 16
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+\.partial)?")
# An entry's modification time says when it was last used, to within this many seconds.
_USE_TIME_PRECISION = 3600


def entry_path(request: Request) -> str:
    """Return the path at which the result of a request is kept."""
    folder = os.environ.get("RAWCUDA_CACHE") or _default_folder()
    settings = FORMAT, describe_installation(), request._replace(text=b"")
    digest = hashlib.sha256(repr(settings).encode())
    digest.update(request.text)
    key = digest.hexdigest()
    return f"{folder}/compiled/{key[0]}/{key}"


def read_entry(path: str) -> Compiled | None:
    """Return what an entry holds, or None if it is missing, damaged or out of date."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            data, last_used = file.readall(), os.fstat(file.fileno()).st_mtime
    except OSError:
        return None
    body = memoryview(data)[_HEADER.size :]
    if len(body) < _SIZES.size or _HEADER.unpack_from(data) != (_MAGIC, FORMAT, zlib.crc32(body)):
        return None
    metadata, ptx, cubin = _split(body)
    report, dependencies = json.loads(metadata.decode())
    if not Dependencies(*dependencies).are_unchanged():
        return None
    if time.time() - last_used > _USE_TIME_PRECISION:
        with suppress(OSError):  # A cache that cannot be written is still of use.
            os.utime(path)
    return Compiled(ptx, cubin, b"", CompilerReport(*report))


def write_entry(path: str, compiled: Compiled, dependencies: Dependencies) -> None:
    """Store an entry, and remove the least recently used ones to make room. A failure is only a warning."""
    metadata = json.dumps([compiled.report, dependencies]).encode()
    body = b"".join([_SIZES.pack(len(metadata), len(compiled.ptx)), metadata, compiled.ptx, compiled.cubin])
    data = _HEADER.pack(_MAGIC, FORMAT, zlib.crc32(body)) + body
    room = MAX_BYTES // _SUBFOLDERS - max(len(data), _MIN_ENTRY_BYTES)
    if room < 0:
        return
    partial = Path(f"{path}.{os.urandom(8).hex()}.partial")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        _shrink(partial.parent, room)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        warnings.warn(
            f"compiled code cannot be cached in {partial.parents[2]}: {error.strerror}. "
            "Set RAWCUDA_CACHE to another folder, or pass cache=False",
            RuntimeWarning,
            stacklevel=stack_level_of_user(),
        )
    finally:
        with suppress(OSError):
            partial.unlink()


def _split(body: memoryview) -> tuple[bytes, bytes, bytes]:
    metadata_bytes, ptx_bytes = _SIZES.unpack_from(body)
    ptx_start = _SIZES.size + metadata_bytes
    cubin_start = ptx_start + ptx_bytes
    return bytes(body[_SIZES.size : ptx_start]), bytes(body[ptx_start:cubin_start]), bytes(body[cubin_start:])


def _shrink(folder: Path, max_bytes: int) -> None:
    """Keep the most recently used files that fit in `max_bytes`. Other processes may be doing the same."""
    files = []
    for path in folder.iterdir():
        if _OUR_FILE.fullmatch(path.name):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, max(status.st_size, _MIN_ENTRY_BYTES), path))
    for _, nbytes, path in sorted(files, reverse=True):
        if (max_bytes := max_bytes - nbytes) < 0:
            path.unlink(missing_ok=True)


def _default_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("rawcuda", appauthor=False)
