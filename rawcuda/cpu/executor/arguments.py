"""The places through which a call passes its arguments and results: `.param` variables and registers."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from rawcuda.cpu.executor.registers import FRAME_START, Register
from rawcuda.cpu.executor.threads import ActiveThreads, Reader
from rawcuda.cpu.memory import Lanes


class Slot(Protocol):
    """One argument or result, on either side of a call. Its value is copied as a list of 64-bit words."""

    nbytes: int

    def get(self, threads: ActiveThreads, destination_bytes: int) -> list[Lanes]: ...

    def put(self, threads: ActiveThreads, words: list[Lanes]) -> None: ...


class FrameSlot:
    """A `.param` variable in local memory. No other variable shares a word with it."""

    def __init__(self, offset: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self.words = range(offset // 8, -(-(offset + nbytes) // 8))

    def get(self, threads: ActiveThreads, destination_bytes: int) -> list[Lanes]:
        first = threads[FRAME_START].view(np.int64) >> 3
        return [threads.batch.local_words[first + word, threads.lanes] for word in self.words]

    def put(self, threads: ActiveThreads, words: list[Lanes]) -> None:
        first = threads[FRAME_START].view(np.int64) >> 3
        for word, values in zip(self.words, words, strict=False):
            threads.batch.local_words[first + word, threads.lanes] = values


class RegisterSlot:
    """A scalar register, or the components of a vector register."""

    def __init__(self, registers: list[Register]) -> None:
        size = registers[0].dtype.itemsize
        self.nbytes = size * len(registers)
        self.registers = registers
        self._words_and_shifts = [divmod(8 * size * index, 64) for index in range(len(registers))]

    def get(self, threads: ActiveThreads, destination_bytes: int) -> list[Lanes]:
        words: list[Lanes] = []
        for register, (_, shift) in zip(self.registers, self._words_and_shifts, strict=True):
            values = threads[register].astype(np.uint64)
            words.append(words.pop() | values << shift if shift else values)
        return words

    def put(self, threads: ActiveThreads, words: list[Lanes]) -> None:
        for register, (word, shift) in zip(self.registers, self._words_and_shifts, strict=True):
            # A call through a pointer of the wrong type can pass too few words. A GPU would read junk too.
            values = words[min(word, len(words) - 1)]
            threads[register] = (values >> shift if shift else values).astype(register.dtype)
        threads.save(self.registers)


class LiteralSlot:
    """A constant argument, or the `_` that discards a result.

    The bits of a constant such as 1.5 depend on whether its parameter is a float or a double.
    """

    nbytes = 8

    def __init__(self, as_32_bits: Reader, as_64_bits: Reader) -> None:
        self._as_32_bits, self._as_64_bits = as_32_bits, as_64_bits

    def get(self, threads: ActiveThreads, destination_bytes: int) -> list[Lanes]:
        read = self._as_32_bits if destination_bytes <= 4 else self._as_64_bits
        return [read(threads).astype(np.uint64)]

    def put(self, threads: ActiveThreads, words: list[Lanes]) -> None:
        pass
