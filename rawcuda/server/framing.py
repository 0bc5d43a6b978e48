"""Messages on a pipe: a line of JSON. If a line `#N` comes before it, N bytes of data come after."""

from __future__ import annotations

import json
import re
from typing import IO, Any, NamedTuple

import numpy as np

from rawcuda.core.values import Array

MOST_LINE_BYTES = 1 << 20
MOST_DATA_BYTES = 1 << 38

PARSE_ERROR, INVALID_REQUEST = -32700, -32600


class ProtocolError(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


class Message(NamedTuple):
    content: Any
    data: Array | None = None  # bytes


def read(pipe: IO[bytes]) -> Message:
    """Raises EOFError at the end. After a ProtocolError the next message can be read."""
    line, data = _line(pipe), None
    if line.startswith(b"#"):
        if not re.fullmatch(rb"#[0-9]{1,15}", line) or (nbytes := int(line[1:])) > MOST_DATA_BYTES:
            raise ProtocolError(
                PARSE_ERROR, f"a line that begins with # gives up to {MOST_DATA_BYTES:,} bytes of data"
            )
        try:
            line = _line(pipe)
        except ProtocolError:
            _skip(pipe, nbytes)
            raise
        try:
            data = _data(pipe, nbytes)
        except MemoryError:
            _skip(pipe, nbytes)
            raise ProtocolError(
                INVALID_REQUEST, f"the server has no room for {nbytes:,} bytes of data"
            ) from None
    try:
        return Message(json.loads(line.decode(), parse_constant=_no_constant), data)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(PARSE_ERROR, f"the line is not JSON in UTF-8: {error}") from None


def write(pipe: IO[bytes], message: Message) -> None:
    if message.data is not None:
        pipe.write(b"#%d\n" % message.data.nbytes)
    pipe.write(json.dumps(message.content, separators=(",", ":")).encode() + b"\n")
    if message.data is not None:
        pipe.write(message.data.data)
    pipe.flush()


def _line(pipe: IO[bytes]) -> bytes:
    """The next that is not blank."""
    while line := pipe.readline(MOST_LINE_BYTES + 1):
        if len(line) > MOST_LINE_BYTES:
            while line and not line.endswith(b"\n"):
                line = pipe.readline(MOST_LINE_BYTES)
            raise ProtocolError(
                INVALID_REQUEST, f"a line has at most {MOST_LINE_BYTES:,} bytes; send arrays as data"
            )
        if line := line.removeprefix(b"\xef\xbb\xbf").strip():
            return line
    raise EOFError


def _skip(pipe: IO[bytes], nbytes: int) -> None:
    for start in range(0, nbytes, MOST_LINE_BYTES):
        _data(pipe, min(MOST_LINE_BYTES, nbytes - start))


def _data(pipe: Any, nbytes: int) -> Array:
    data = np.empty(nbytes, np.uint8)
    if pipe.readinto(data) < nbytes:
        raise EOFError
    return data


def _no_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}; send such a value as hex")
