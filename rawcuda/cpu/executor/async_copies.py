"""Completes the asynchronous copies that are in flight, when a thread waits for them."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.batch import AsyncCopy, Batch
from rawcuda.cpu.memory import Lanes


def finish_copies(batch: Batch, copies: list[AsyncCopy], lanes: Lanes, below_group: Lanes = np.inf) -> None:
    """Complete those of some copies that the threads `lanes` have started, in groups below `below_group`."""
    limits = np.full(batch.thread_count, -1.0)
    limits[lanes] = below_group
    for copy in copies:
        if not (is_due := copy.is_in_flight & (copy.group < limits[copy.lanes])).any():
            continue
        copy.is_in_flight[is_due] = False
        due = copy if is_due.all() else copy.where(is_due)
        if due.verb == "write":
            batch.shared.views[4][due.first_word[:, None] + np.arange(due.words.shape[1])] = due.words
        if batch.checker:
            batch.checker.finish_copy(due)
    batch.async_copies = [copy for copy in batch.async_copies if copy.is_in_flight.any()]
