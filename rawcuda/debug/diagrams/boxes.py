"""What a diagram is made of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_LONGEST_TEXT = 80


class Row(NamedTuple):
    """A value, or a pointer: to a `target`, or to what `note` says."""

    name: str
    value: str = ""
    target: Box | None = None
    note: str = ""  # with a target, how far into it
    is_dangling: bool = False


@dataclass(eq=False)
class Box:
    side: Literal["host", "device"]
    title: str
    address: int | None = None  # None for a Python object
    rows: list[Row] = field(default_factory=list)


def tidy(text: str) -> str:
    """Users' text as one short line, with no control characters."""
    text = text if text.isprintable() else repr(text)
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."
