"""Notices when the threads of a batch only spin on mbarriers whose phases can never end."""

from __future__ import annotations

import time

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import mbarriers
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.code import Jump
from rawcuda.cpu.executor.errors import FaultError

# A loop may give up by itself, after some tries or some time. So it gets at least this much of both.
_PATIENCE_ROUNDS, _PATIENCE_SECONDS = 1000, 2.0


class StallWatch:
    """Counts the rounds of a scheduler in which nothing happened but failed waits for mbarriers."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._idle_rounds = 0
        self._idle_since = 0.0

    def note_progress(self) -> None:
        self._idle_rounds = 0

    def end_round(self, spinning: list[Jump]) -> None:
        """Take the threads that can still run. Raises FaultError if they have long done nothing but wait."""
        batch, failed_waits = self._batch, self._batch.failed_waits
        if not failed_waits:
            self.note_progress()
            return
        batch.failed_waits, has_failed = [], np.zeros(batch.thread_count, bool)
        for wait in failed_waits:
            has_failed[wait.lanes] = True
        if not (spinning and all(has_failed[jump.lanes].all() for jump in spinning)):
            self.note_progress()
            return
        if not self._idle_rounds:
            self._idle_since = time.monotonic()
        self._idle_rounds += 1
        if self._idle_rounds > _PATIENCE_ROUNDS and time.monotonic() - self._idle_since > _PATIENCE_SECONDS:
            lanes, barriers, instruction, depth = failed_waits[0]
            problem = (
                f"the mbarrier's phase never ends: it {mbarriers.describe(batch, barriers[0])}; "
                "every thread has exited or is waiting"
            )
            fault = FaultError(lanes[0], problem, raw.CUDA_ERROR_LAUNCH_FAILED, "barrier")
            fault.locate(instruction, depth)
            raise fault
