"""Reads and writes messages on a pipe.

A message is one line of JSON. If the line `#N` comes before it, N bytes of binary data come after it.
"""

from __future__ import annotations

import json
import re
from typing import IO, Any, NamedTuple

import numpy as np

from rawcuda.core.types.dtypes import Array

MAX_LINE_BYTES = 1 << 20
MAX_DATA_BYTES = 1 << 38

PARSE_ERROR, INVALID_REQUEST = -32700, -32600


class ProtocolError(Exception):
    """A request that breaks the protocol. `code` is its JSON-RPC error code."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


class Message(NamedTuple):
    """A decoded line of JSON, and the binary data that goes with it, as an array of uint8."""

    content: Any
    data: Array | None = None


def read(pipe: IO[bytes]) -> Message:
    """Return the next message, or raise EOFError at the end of the input.

    A bad message raises ProtocolError. It is skipped whole, so the caller can go on to read the next.
    """
    line, data = _read_line(pipe), None
    if line.startswith(b"#"):
        if not re.fullmatch(rb"#[0-9]{1,15}", line) or (nbytes := int(line[1:])) > MAX_DATA_BYTES:
            raise ProtocolError(
                PARSE_ERROR, f"a line that begins with # gives up to {MAX_DATA_BYTES:,} bytes of data"
            )
        try:
            line = _read_line(pipe)
        except ProtocolError:
            _skip(pipe, nbytes)
            raise
        try:
            data = _read_data(pipe, nbytes)
        except MemoryError:
            _skip(pipe, nbytes)
            raise ProtocolError(
                INVALID_REQUEST, f"the server has no room for {nbytes:,} bytes of data"
            ) from None
    try:
        return Message(json.loads(line.decode(), parse_constant=_refuse_constant), data)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(PARSE_ERROR, f"the line is not JSON in UTF-8: {error}") from None


def write(pipe: IO[bytes], message: Message) -> None:
    if message.data is not None:
        pipe.write(b"#%d\n" % message.data.nbytes)
    pipe.write(json.dumps(message.content, separators=(",", ":")).encode() + b"\n")
    if message.data is not None:
        pipe.write(message.data.data)
    pipe.flush()


def _read_line(pipe: IO[bytes]) -> bytes:
    """Return the next line that is not blank, without a byte order mark or surrounding white space."""
    while line := pipe.readline(MAX_LINE_BYTES + 1):
        if len(line) > MAX_LINE_BYTES:
            while line and not line.endswith(b"\n"):
                line = pipe.readline(MAX_LINE_BYTES)
            raise ProtocolError(
                INVALID_REQUEST, f"a line has at most {MAX_LINE_BYTES:,} bytes; send arrays as data"
            )
        if line := line.removeprefix(b"\xef\xbb\xbf").strip():
            return line
    raise EOFError


def _skip(pipe: IO[bytes], nbytes: int) -> None:
    """Discard this many bytes, in pieces that need little memory."""
    for start in range(0, nbytes, MAX_LINE_BYTES):
        _read_data(pipe, min(MAX_LINE_BYTES, nbytes - start))


def _read_data(pipe: Any, nbytes: int) -> Array:
    data = np.empty(nbytes, np.uint8)
    if pipe.readinto(data) < nbytes:
        raise EOFError
    return data


def _refuse_constant(name: str) -> None:
    """Refuse NaN and Infinity, which Python's parser would accept although they are not JSON."""
    raise ValueError(f"JSON has no {name}; send such a value as hex")
