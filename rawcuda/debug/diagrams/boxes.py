"""The boxes and rows that a diagram is made of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_MAX_TEXT_LENGTH = 80


class Row(NamedTuple):
    """One line of a box: a `value`, a pointer to a `target`, or a pointer to something that `note` names."""

    name: str
    value: str = ""
    target: Box | None = None
    note: str = ""  # If there is a target, this says how far into it the pointer points.
    is_dangling: bool = False


@dataclass(eq=False)
class Box:
    """A Python object on the host, or a piece of memory."""

    side: Literal["host", "device"]
    title: str
    address: int | None = None  # This is None for a Python object.
    rows: list[Row] = field(default_factory=list)


def tidy(text: str) -> str:
    """Return a user's text as one short line that has no control characters."""
    text = text if text.isprintable() else repr(text)
    return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 3] + "..."
