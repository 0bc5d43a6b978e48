"""Phrases that many error messages share."""

from __future__ import annotations

import numpy as np

# Other libraries have classes of these names too, and "takes an Event, got an Event" would explain nothing.
_SHARED_CLASS_NAMES = {"Buffer", "Context", "Device", "Event", "Graph", "Module", "Stream", "Struct"}


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 byte" or "4,096 bytes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(value: object) -> str:
    """Return a short phrase for a value that a user passed, such as "the float 1.5" or "a list"."""
    if isinstance(value, np.ndarray):
        return f"a host array ({value.dtype}{list(value.shape)})"
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return f"the {type(value).__name__} {show_number(value)}"
    name, module = type(value).__name__, str(type(value).__module__)
    if name in _SHARED_CLASS_NAMES and module.partition(".")[0] != "rawcuda":
        name = f"{module.partition('._')[0]}.{name}"
    return "None" if value is None else f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def show_number(number: object) -> str:
    """Return a number as text. A huge integer is given by its size, because Python may refuse to print it."""
    if isinstance(number, int) and number.bit_length() > 128:
        return f"an integer of {number.bit_length()} bits"
    return str(number)
