"""Registers, and the frames that hold their values between basic blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from rawcuda.cpu.memory import Lanes


class Register:
    """One scalar register of a function. It has no value itself, but is the key under which values are kept.

    Values are always stored as unsigned integers or bools, whatever type an instruction reads them as.
    """

    __slots__ = ("dtype", "name")

    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        self.name = name
        self.dtype = dtype if dtype.kind == "b" else np.dtype(f"u{dtype.itemsize}")


# PTX has no names for these. The first two bound the current call's part of local memory, and CALLER is the
# index of the call site to return to.
FRAME_START, FRAME_END, CALLER = (Register(name, np.dtype("u8")) for name in ("start", "end", "caller"))
CARRY = Register("carry", np.dtype(bool))


class Frame(dict[Register, Lanes]):
    """The register values of all threads of a batch, at one call depth.

    An array may be shared with other registers, so it is copied before it is changed. `unshared` has the
    registers whose arrays only this frame refers to, and which can therefore be changed in place.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.unshared: set[Register] = set()

    def __missing__(self, register: Register) -> Lanes:
        return np.zeros(1, register.dtype)
