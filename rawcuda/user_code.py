"""Finds the line of the user's program that called into rawcuda."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType

# Generated launch stubs have a file name that begins with "<rawcuda ".
_OUR_FILES = (os.path.dirname(__file__) + os.sep, "<rawcuda ", contextlib.__file__)  # noqa: PTH120


def is_our_file(name: str) -> bool:
    return name.startswith(_OUR_FILES)


def our_frames() -> Iterator[FrameType]:
    """Yield rawcuda's own frames, from the caller's outwards. The `f_back` of the last one is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_our_file(frame.f_code.co_filename):
        yield frame
        frame = frame.f_back


def stack_level_of_user() -> int:
    """Return the `stacklevel` at which the caller's `warnings.warn` names the user's line."""
    return len(list(our_frames()))
