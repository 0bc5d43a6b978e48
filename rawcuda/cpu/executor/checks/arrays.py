"""Small operations on arrays that the checks use for nearly every instruction."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.memory import Lanes


# A kernel in which one thread runs at a time has tiny arrays. For those, these two are several times as fast
# as the methods `any` and `all`.
def any_of(values: Lanes) -> bool:
    return bool(np.count_nonzero(values))


def all_of(values: Lanes) -> bool:
    return int(np.count_nonzero(values)) == len(values)


def extremes_of(values: Lanes) -> tuple[int, int]:
    """Return the lowest and the highest of some integers. The methods `min` and `max` take longer to call."""
    return values.item(values.argmin()), values.item(values.argmax())


def is_ascending(values: Lanes) -> bool:
    """Return whether each item is above the one before it. If so, they are all distinct."""
    return len(values) == 1 or all_of(values[1:] > values[:-1])


def starts_of_runs(values: Lanes) -> Lanes:
    """Return which items differ from the one before them."""
    is_start = np.empty(len(values), bool)
    is_start[:1] = True
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def distinct(values: Lanes) -> Lanes:
    """Return the same as `np.unique`, but much sooner if equal values are mostly neighbours."""
    if is_ascending(values):
        return values
    values = np.sort(values[starts_of_runs(values)])
    return values[starts_of_runs(values)]
