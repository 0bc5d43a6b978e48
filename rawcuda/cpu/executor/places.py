"""Where calls pass their arguments and results."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.wave import FRAME_START, Reader, Register, Wave
from rawcuda.cpu.memory import Lanes


class InFrame:
    """A `.param` variable, which starts on a word and has its last word to itself."""

    def __init__(self, offset: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self._words = range(offset // 8, -(-(offset + nbytes) // 8))

    def get(self, wave: Wave, nbytes: int) -> list[Lanes]:
        first = wave[FRAME_START].view(np.int64) >> 3
        return [wave.batch.local[first + word, wave.lanes] for word in self._words]

    def put(self, wave: Wave, words: list[Lanes]) -> None:
        first = wave[FRAME_START].view(np.int64) >> 3
        for word, values in zip(self._words, words, strict=False):
            wave.batch.local[first + word, wave.lanes] = values


class InRegisters:
    def __init__(self, registers: list[Register]) -> None:
        size = registers[0].dtype.itemsize
        self.nbytes = size * len(registers)
        self._registers = registers
        self._positions = [divmod(8 * size * number, 64) for number in range(len(registers))]

    def get(self, wave: Wave, nbytes: int) -> list[Lanes]:
        words: list[Lanes] = []
        for register, (_, shift) in zip(self._registers, self._positions, strict=True):
            values = wave[register].astype(np.uint64)
            words.append(words.pop() | values << shift if shift else values)
        return words

    def put(self, wave: Wave, words: list[Lanes]) -> None:
        for register, (word, shift) in zip(self._registers, self._positions, strict=True):
            values = words[min(word, len(words) - 1)]
            wave[register] = (values >> shift if shift else values).astype(register.dtype)
        wave.save(self._registers)


class Literal:
    """An argument written into the call."""

    nbytes = 8

    def __init__(self, as_32_bits: Reader, as_64_bits: Reader) -> None:
        self._as_32_bits, self._as_64_bits = as_32_bits, as_64_bits

    def get(self, wave: Wave, nbytes: int) -> list[Lanes]:
        return [(self._as_32_bits if nbytes <= 4 else self._as_64_bits)(wave).astype(np.uint64)]

    def put(self, wave: Wave, words: list[Lanes]) -> None:
        """As a result, a literal is `_`, which takes nothing."""
