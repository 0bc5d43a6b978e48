"""Keeps a second value beside each register and each byte of local memory."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from rawcuda.cpu.executor.arguments import FrameSlot, RegisterSlot, Slot
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.registers import FRAME_END, FRAME_START, Register
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes, Store


class Shadows(dict[Register, Register]):
    """One kind of shadow value, for the threads of one batch.

    A register's shadow is another register of the same size, so frames and subsets of threads handle it like
    any other. Most shadows are always zero, and cost nothing: a register becomes a key of this mapping only
    when its shadow is first set. The shadow of local memory that was never written is `blank`, in each byte.
    """

    def __init__(self, batch: Batch, blank: int = 0) -> None:
        self._batch = batch
        self._blank = blank
        self._local = Store.filled(0, blank)

    def read(self, threads: ActiveThreads, register: object) -> Lanes | None:
        """Return the shadow of a register. None stands for zero, and is the shadow of any other operand."""
        shadow = self.get(register) if isinstance(register, Register) else None
        return shadow and threads[shadow]

    def write(self, threads: ActiveThreads, register: Register, values: Lanes | None) -> None:
        if values is not None:
            shadow = self._shadow_of(register)
            threads[shadow] = values.astype(shadow.dtype, copy=False)
        elif known := self.get(register):
            threads[known] = np.zeros(1, known.dtype)

    def of(self, registers: Iterable[Register]) -> list[Register]:
        """Return the shadows of those registers that have one."""
        return [self[register] for register in registers if register in self]

    @property
    def local(self) -> Store:
        """The shadow of the batch's local memory, which has the same layout."""
        old, nbytes = self._local.bytes, len(self._batch.local.bytes)
        if len(old) < nbytes:
            self._local = Store.filled(nbytes, self._blank)
            self._local.bytes[: len(old)] = old
        return self._local

    def enter_frame(self, threads: ActiveThreads) -> None:
        """Forget what an earlier call left in the local memory of a new one."""
        first, end = (threads[register].view(np.int64) >> 3 for register in (FRAME_START, FRAME_END))
        rows = first + np.arange(int(end[0] - first[0]))[:, None]
        self._local_words()[rows, threads.lanes] = self._blank * 0x0101010101010101

    def pass_value(self, source: Slot, sender: ActiveThreads, target: Slot, receiver: ActiveThreads) -> None:
        """Copy the shadow of an argument or a result, as the call copies its value."""
        words = [np.zeros(1, np.uint64)] * -(-target.nbytes // 8)
        if isinstance(source, FrameSlot):
            first = sender[FRAME_START].view(np.int64) >> 3
            words = [self._local_words()[first + word, sender.lanes] for word in source.words]
        elif isinstance(source, RegisterSlot) and self.of(source.registers):
            words = self._shadow_slot(source).get(sender, target.nbytes)
        self.put(target, receiver, words)

    def put(self, target: Slot, threads: ActiveThreads, words: list[Lanes]) -> None:
        """Set the shadow of an argument or a result."""
        if isinstance(target, FrameSlot):
            first = threads[FRAME_START].view(np.int64) >> 3
            for word, values in zip(target.words, words, strict=False):
                self._local_words()[first + word, threads.lanes] = values
        elif isinstance(target, RegisterSlot) and (self.of(target.registers) or any(map(np.any, words))):
            self._shadow_slot(target).put(threads, words)

    def _local_words(self) -> Lanes:
        return self.local.views[8].reshape(-1, self._batch.thread_count)

    def _shadow_slot(self, slot: RegisterSlot) -> RegisterSlot:
        return RegisterSlot([self._shadow_of(register) for register in slot.registers])

    def _shadow_of(self, register: Register) -> Register:
        if register not in self:
            self[register] = Register(register.name, np.dtype(f"u{register.dtype.itemsize}"))
        return self[register]
