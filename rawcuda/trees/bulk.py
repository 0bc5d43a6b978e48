"""The fast path for a table of many short rows of one dtype. It runs no Python code for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rawcuda.trees.tree_layout import Integers

# We make several passes over the rows. Taking them in chunks keeps them in the cache between passes.
_ROWS_PER_CHUNK = 1024
# Longer rows cost more to copy here than to visit one by one.
_MAX_AVERAGE_ROW_BYTES = 2048


class JoinedRows(NamedTuple):
    """The rows of a table: the `id` and the length of each, and all their values."""

    ids: Integers
    lengths: Integers
    runs: list[Any]  # These hold the rows end to end, with one zero in place of each empty row.


def join_rows(items: Sequence[Any], dtype: np.dtype[Any]) -> JoinedRows | None:
    """Join distinct, short NumPy arrays of one axis and exactly this dtype. Return None for other items."""
    ids, lengths, runs = [], [], []
    filler = np.zeros(1, dtype)
    for start in range(0, len(items), _ROWS_PER_CHUNK):
        chunk = items[start : start + _ROWS_PER_CHUNK]
        if set(map(type, chunk)) != {np.ndarray} or chunk[0].ndim != 1:
            return None
        ids.append(np.fromiter(map(id, chunk), np.int64, len(chunk)))
        try:
            lengths.append(np.fromiter(map(len, chunk), np.int64, len(chunk)))
            if lengths[-1].mean() * dtype.itemsize > _MAX_AVERAGE_ROW_BYTES:
                return None
            if not lengths[-1].all():
                chunk = [part for row in chunk for part in ([row] if len(row) else [row, filler])]
            runs.append(np.concatenate(chunk, dtype=dtype, casting="no"))
        except (TypeError, ValueError):  # A row has another dtype, or another number of axes.
            return None
    rows = JoinedRows(np.concatenate(ids), np.concatenate(lengths), runs)
    return rows if np.diff(np.sort(rows.ids)).all() else None
