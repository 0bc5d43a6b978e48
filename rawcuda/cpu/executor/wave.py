"""Registers, and the threads that run an instruction together."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rawcuda import raw
from rawcuda.cpu.memory import Lanes

if TYPE_CHECKING:
    from rawcuda.cpu.executor.batch import Batch


class Register:
    """Its values are unsigned, or bool, whatever type an instruction gives them."""

    __slots__ = ("dtype", "name")

    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        self.name = name
        self.dtype = dtype if dtype.kind == "b" else np.dtype(f"u{dtype.itemsize}")


# What a call needs and PTX does not name: where a frame starts and ends in local memory, and who called.
FRAME_START, FRAME_END, CALLER = (Register(name, np.dtype("u8")) for name in ("start", "end", "caller"))
CARRY = Register("carry", np.dtype(bool))


class Frame(dict[Register, Lanes]):
    """The registers of all of a batch's threads, at one depth of calls.

    Arrays are shared freely and so never changed, but for those in `private`, which only this holds.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.private: set[Register] = set()

    def __missing__(self, register: Register) -> Lanes:
        return np.zeros(1, register.dtype)


class Wave(dict[Register, Lanes]):
    """Some threads, and their own values of the registers that they have touched in one basic block."""

    __slots__ = ("_frame", "_pick", "_source", "batch", "depth", "lanes", "spans")

    def __init__(self, batch: Batch, depth: int, lanes: Lanes) -> None:
        self.batch = batch
        self.depth = depth
        self.lanes = lanes  # the threads' places in the batch, ascending
        self.spans: dict[object, Any] = {}  # what `access` has worked out about recent addresses
        self._frame = batch.frame(depth)
        self._source: Frame | Wave = self._frame
        self._pick = None if len(lanes) == batch.count else lanes

    def __missing__(self, register: Register) -> Lanes:
        values = self._source[register]
        if self._pick is None:
            self._frame.private.discard(register)
        elif len(values) > 1:
            values = values.take(self._pick)
        self[register] = values
        return values

    def subset(self, pick: Lanes) -> Wave:
        """The threads at some places in this wave."""
        part = Wave(self.batch, self.depth, self.lanes.take(pick))
        part._source, part._pick = self, pick
        return part

    def own(self, values: Lanes) -> Lanes:
        """This wave's share of an array over the whole batch."""
        return values if len(values) in (1, len(self.lanes)) else values.take(self.lanes)

    def each(self, values: Lanes) -> Lanes:
        """With one value for each thread, even if all are the same."""
        return values if len(values) == len(self.lanes) else values.repeat(len(self.lanes))

    def save(self, registers: Iterable[Register]) -> None:
        """Write to the frame, for later basic blocks."""
        frame = self._frame
        for register in registers:
            values = self[register]
            if len(self.lanes) == frame.count:
                frame[register] = values
                frame.private.discard(register)
                continue
            if register not in frame.private:
                frame[register] = np.broadcast_to(frame[register], frame.count).copy()
                frame.private.add(register)
            frame[register][self.lanes] = values


Reader: TypeAlias = Callable[[Wave], Lanes]
Writer: TypeAlias = Callable[[Wave, Lanes], None]
Step: TypeAlias = Callable[[Wave], None]


class FaultError(Exception):
    """What one thread did wrong. The batch adds which kernel, thread and line."""

    def __init__(self, lane: int, problem: str, status: int = raw.CUDA_ERROR_ILLEGAL_ADDRESS) -> None:
        super().__init__(problem)
        self.lane = int(lane)
        self.status = status
