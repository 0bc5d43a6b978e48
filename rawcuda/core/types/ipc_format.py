"""What the IPC handles of buffers and of events have in common.

A handle is a JSON object. It has a format, the driver's bytes in hexadecimal, and the process that made it.
"""

from __future__ import annotations

import ctypes
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rawcuda.errors import ArgumentError
from rawcuda.text import describe

FORMAT = 1

_PROCESS_TOKEN = os.urandom(8).hex()  # Process ids alone repeat from one container to the next.

_Handle = TypeVar("_Handle", bound=ctypes.Structure)


def encode(key: str, handle: ctypes.Structure, **fields: object) -> bytes:
    """Return a handle that has the driver's own under `key`."""
    owner = [_PROCESS_TOKEN, os.getpid()]
    return json.dumps({"format": FORMAT, key: bytes(handle).hex(), "owner": owner, **fields}).encode()


@contextmanager
def decoding(
    data: bytes, noun: str, key: str, handle_type: type[_Handle]
) -> Iterator[tuple[_Handle, int, dict[str, Any]]]:
    """Give the block the driver's handle, the id of the process that made it, and all the fields.

    Raise ArgumentError if a field is bad, even one that the block reads, or if this process made the handle.
    """
    try:
        fields = json.loads(data)
        if fields["format"] != FORMAT:
            raise ValueError(f"it is in format {fields['format']}, and this rawcuda reads {FORMAT}")
        handle = handle_type.from_buffer_copy(bytes.fromhex(fields[key]))
        token, process = fields["owner"]
        yield handle, process, fields
    except (KeyError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        problem = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"{describe(data)} is not what {noun}.ipc_handle() gives: {problem}") from None
    if (token, process) == (_PROCESS_TOKEN, os.getpid()):
        raise ArgumentError(
            f"an IPC handle cannot be opened in the process that made it; use the {noun} itself"
        )
