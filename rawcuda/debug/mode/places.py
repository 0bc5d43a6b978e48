"""Where the user's program is."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_NOT_THE_USERS = (os.fspath(Path(__file__).parents[2]) + os.sep, "<rawcuda ", contextlib.__file__)


class Place(NamedTuple):
    file: str
    line: int
    called: str  # the function of ours that this line called

    def __str__(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}"  # noqa: PTH109


def here() -> Place:
    frame: FrameType | None = sys._getframe()
    called = ""
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        called, frame = frame.f_code.co_name, frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno, called) if frame else Place("rawcuda", 0, called)
