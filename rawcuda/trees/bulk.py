"""The usual large table, many short rows of one dtype, taken in with no Python code for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rawcuda.trees.tree_layout import Integers

# Rows are looked at several times, and so a chunk at a time, while it is in the cache.
_CHUNK = 1024
# Longer rows cost more to copy here than to visit one by one.
_LONGEST_AVERAGE_BYTES = 2048


class Rows(NamedTuple):
    ids: Integers
    lengths: Integers
    runs: list[Any]  # the rows end to end, with one zero for each empty one


def join_rows(items: Sequence[Any], dtype: np.dtype[Any]) -> Rows | None:
    """None unless the items are distinct, plain, short arrays with one axis and exactly this dtype."""
    ids, lengths, runs = [], [], []
    filler = np.zeros(1, dtype)
    for start in range(0, len(items), _CHUNK):
        chunk = items[start : start + _CHUNK]
        if set(map(type, chunk)) != {np.ndarray} or chunk[0].ndim != 1:
            return None
        ids.append(np.fromiter(map(id, chunk), np.int64, len(chunk)))
        try:
            lengths.append(np.fromiter(map(len, chunk), np.int64, len(chunk)))
            if lengths[-1].mean() * dtype.itemsize > _LONGEST_AVERAGE_BYTES:
                return None
            if not lengths[-1].all():
                chunk = [part for row in chunk for part in ([row] if len(row) else [row, filler])]
            runs.append(np.concatenate(chunk, dtype=dtype, casting="no"))
        except (TypeError, ValueError):  # another dtype, or another number of axes
            return None
    rows = Rows(np.concatenate(ids), np.concatenate(lengths), runs)
    return rows if np.diff(np.sort(rows.ids)).all() else None
