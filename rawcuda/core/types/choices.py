"""Checks options that take one of a few values."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from rawcuda.errors import ArgumentError


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise ArgumentError unless an option is one of some strings, integers or None."""
    if not (value is None or isinstance(value, str | int | np.integer)) or value not in choices:
        *others, last = map(repr, choices)
        raise ArgumentError(f"{name} is {', '.join(others)} or {last}, got {value!r:.60}")
