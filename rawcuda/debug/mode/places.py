"""Lines of the user's program, which debug mode records for everything that it sees."""

from __future__ import annotations

import os
from typing import NamedTuple

from rawcuda.user_code import our_frames

# If the user's line called one of these functions of rawcuda's, a free is what that line asked for.
_CLOSING_FUNCTIONS = {"close", "__exit__", "checked", "intercepted"}


class Place(NamedTuple):
    """A line of the user's program, and the name of the rawcuda function that it called."""

    file: str
    line: int
    called: str

    def __str__(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}"  # noqa: PTH109


def here() -> Place:
    """Return the line of the user's program that is running on this thread."""
    outermost = [*our_frames()][-1]
    called, user = outermost.f_code.co_name, outermost.f_back
    return Place(user.f_code.co_filename, user.f_lineno, called) if user else Place("rawcuda", 0, called)


def freed_here(verb: str) -> str:
    """Return a phrase such as "freed at a.py:3". The free of a dropped buffer happens during a later call."""
    place = here()
    if place.called in _CLOSING_FUNCTIONS:
        return f"{verb} at {place}"
    return f"let go of earlier, and {verb} during the call at {place}"
