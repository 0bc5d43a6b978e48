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

    def get(self, wave: Wave) -> list[Lanes]:
        first = wave[FRAME_START].view(np.int64) >> 3
        return [wave.batch.local[first + word, wave.lanes] for word in self._words]

    def put(self, wave: Wave, words: list[Lanes]) -> None:
        first = wave[FRAME_START].view(np.int64) >> 3
        for word, values in zip(self._words, words, strict=False):
            wave.batch.local[first + word, wave.lanes] = values


class InRegister:
    def __init__(self, register: Register) -> None:
        self.nbytes = register.dtype.itemsize
        self._register = register

    def get(self, wave: Wave) -> list[Lanes]:
        return [wave[self._register].astype(np.uint64)]

    def put(self, wave: Wave, words: list[Lanes]) -> None:
        wave[self._register] = words[0].astype(self._register.dtype)
        wave.save([self._register])


class Literal:
    """An argument written into the call."""

    nbytes = 8

    def __init__(self, read: Reader) -> None:
        self._read = read

    def get(self, wave: Wave) -> list[Lanes]:
        return [self._read(wave).astype(np.uint64)]

    def put(self, wave: Wave, words: list[Lanes]) -> None:
        """As a result, a literal is `_`, which takes nothing."""
