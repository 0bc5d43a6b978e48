"""What names mean inside a function."""

from __future__ import annotations

import re
from typing import NamedTuple, TypeAlias

from rawcuda.cpu.executor.code import BasicBlock, Routine, SharedVariable
from rawcuda.cpu.executor.types import DTYPES
from rawcuda.cpu.executor.wave import Register
from rawcuda.ptx import Parameter, Variable
from rawcuda.ptx.syntax import Directive


class Fixed(NamedTuple):
    """A variable whose address is known at load."""

    space: str
    address: int
    element_bytes: int


class Framed(NamedTuple):
    """A `.local` or `.param` variable in the frame, or a kernel's parameter in its block of arguments."""

    space: str
    offset: int
    nbytes: int
    element_bytes: int


class Opaque:
    """A texture, sampler or surface."""


# A vector register, or one of 128 bits, is a list of plain ones.
Meaning: TypeAlias = (
    Register | list[Register] | Fixed | Framed | SharedVariable | Routine | BasicBlock | Directive | Opaque
)


class Scope:
    def __init__(self, outer: Scope | None = None) -> None:
        self.names: dict[str, Meaning] = {}
        self._families: dict[str, tuple[int, str, int]] = {}
        self._outer = outer

    def declare_register(self, name: str, type_name: str, lanes: int, count: int | None) -> None:
        if count is None:
            self.names[name] = _registers(name, type_name, lanes)
        else:  # `%r<1000>`: made when used
            self._families[name] = count, type_name, lanes

    def find(self, name: str) -> Meaning | None:
        if name not in self.names and (numbered := re.fullmatch(r"(.*?)(\d{1,9})", name)):
            # A family's own name may end in a digit.
            for cut in range(len(numbered[1]), len(name)):
                count, type_name, lanes = self._families.get(name[:cut], (0, "", 0))
                if int(name[cut:]) < count:
                    self.names[name] = _registers(name, type_name, lanes)
        if name in self.names:
            return self.names[name]
        return self._outer.find(name) if self._outer else None


def element_bytes(declaration: Variable | Parameter) -> int:
    """Return the size of one element of an array. A texture, sampler or surface counts as its handle."""
    return 16 if declaration.type == "b128" else DTYPES.get(declaration.type, DTYPES["b64"]).itemsize


def registers_of(meaning: Meaning) -> list[Register]:
    if isinstance(meaning, Register):
        return [meaning]
    return meaning if isinstance(meaning, list) else []


def _registers(name: str, type_name: str, lanes: int) -> Register | list[Register]:
    if type_name == "b128":
        type_name, lanes = "b64", 2
    registers = [Register(name, DTYPES[type_name]) for _ in range(lanes)]
    return registers if lanes > 1 else registers[0]
