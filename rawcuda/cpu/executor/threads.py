"""The set of threads that runs a basic block together. Every instruction's closure is called with one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.registers import Frame, Register
from rawcuda.cpu.memory import Lanes


class ActiveThreads(dict[Register, Lanes]):
    """The threads of a batch that are at the same basic block and call depth.

    `threads[register]` is an array with one value for each of them, or with a single value if all agree.
    A register is copied in from the frame when it is first read. A value that is written stays here, and is
    lost at the end of the basic block unless it is saved.
    """

    __slots__ = ("_frame", "_positions", "_source", "address_cache", "batch", "depth", "lanes")

    def __init__(
        self, batch: Batch, depth: int, lanes: Lanes, parent: tuple[ActiveThreads, Lanes] | None = None
    ) -> None:
        """`lanes` must be in ascending order. Only `subset` passes `parent`."""
        self.batch = batch
        self.depth = depth
        self.lanes = lanes
        self.address_cache: dict[int, Any] = {}  # `access.py` keeps the bounds of recent addresses here.
        self._frame = batch.frame(depth)
        # A register's first value is `_source[register]` at `_positions`, where None stands for all of them.
        self._source: Frame | ActiveThreads
        self._positions: Lanes | None
        in_frame = self._frame, None if len(lanes) == batch.thread_count else lanes
        self._source, self._positions = parent or in_frame

    def __missing__(self, register: Register) -> Lanes:
        values = self._source[register]
        if self._positions is None:
            self._frame.unshared.discard(register)
        elif len(values) > 1:
            values = values.take(self._positions)
        self[register] = values
        return values

    def subset(self, positions: Lanes) -> ActiveThreads:
        """Return the threads at some positions of `lanes`. They see the register values written so far.

        A position may be repeated, for a thread that makes many accesses in one instruction.
        """
        return ActiveThreads(self.batch, self.depth, self.lanes.take(positions), (self, positions))

    def merge(self, subset: ActiveThreads, positions: Lanes, registers: Iterable[Register]) -> None:
        """Take over the values that a subset has written to some registers."""
        for register in registers:
            merged = np.array(self.broadcast(self[register]))
            merged[positions] = subset[register]
            self[register] = merged

    def select(self, batch_values: Lanes) -> Lanes:
        """Return these threads' elements of an array that covers the whole batch."""
        return (
            batch_values
            if self._positions is None or len(batch_values) == 1
            else batch_values.take(self.lanes)
        )

    def broadcast(self, values: Lanes) -> Lanes:
        """Return an array with one value for each thread, even if `values` has a single one for all."""
        return values if len(values) == len(self.lanes) else values.repeat(len(self.lanes))

    def save(self, registers: Iterable[Register]) -> None:
        """Write some registers to the frame, where later basic blocks will find them."""
        frame = self._frame
        for register in registers:
            values = self[register]
            if len(self.lanes) == frame.thread_count:
                frame[register] = values
                frame.unshared.discard(register)
                continue
            if register not in frame.unshared:
                frame[register] = np.broadcast_to(frame[register], frame.thread_count).copy()
                frame.unshared.add(register)
            frame[register][self.lanes] = values


# These read and write one operand of an instruction.
Reader: TypeAlias = Callable[[ActiveThreads], Lanes]
Writer: TypeAlias = Callable[[ActiveThreads, Lanes], None]
