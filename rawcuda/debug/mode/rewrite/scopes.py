"""Resolves the names in a function's body, and prints operands as PTX."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rawcuda.ptx import Parameter, Variable
from rawcuda.ptx.syntax import Block, Group, Instruction, Name, Operand


class Scope:
    """The declarations of one pair of braces, inside those of `parent`."""

    def __init__(self, declarations: Iterable[object], parent: Scope | None = None) -> None:
        self._declared = {d.name: d for d in declarations if isinstance(d, Variable | Parameter)}
        self._parent = parent

    def find(self, name: str) -> Variable | Parameter | None:
        """Return the declaration of a name. A register such as `%rd12` may be declared by `%rd<20>`."""
        scope: Scope | None = self
        while scope:
            if found := scope.find_here(name):
                return found
            scope = scope.parent
        return None

    def find_here(self, name: str) -> Variable | Parameter | None:
        found = self._declared.get(name)
        while found is None and name[-1:].isdigit():
            name = name[:-1]
            found = found if (found := self._declared.get(name)) and found.space == "reg" else None
        return found

    @property
    def parent(self) -> Scope | None:
        return self._parent

    def register_type(self, name: str) -> str | None:
        """Return the PTX type of a scalar register, such as "b32", or None for any other name."""
        declared = self.find(name)
        return declared.type if declared and declared.space == "reg" and not declared.shape else None


def instructions_in(block: Block, outer: Scope) -> Iterator[tuple[Instruction, Scope]]:
    """Yield the instructions of a block and of the blocks inside it, each with its scope."""
    scope = Scope(block.statements, outer)
    for statement in block.statements:
        if isinstance(statement, Instruction):
            yield statement, scope
        elif isinstance(statement, Block):
            yield from instructions_in(statement, scope)


def names_in(operands: Iterable[Operand]) -> Iterator[str]:
    """Yield the names among some operands, including those in vectors but not those in addresses."""
    for operand in operands:
        if isinstance(operand, Name):
            yield operand.name
        elif isinstance(operand, Group):
            yield from names_in(operand.items)


def destinations(instruction: Instruction) -> list[str]:
    """Return the names that an instruction may write. PTX always puts them in the first operand."""
    is_input = instruction.opcode in ("bra", "brx", "nanosleep", "stackrestore") or (
        instruction.opcode in ("bar", "barrier") and "red" not in instruction.modifiers
    )
    return [] if is_input else list(names_in(instruction.operands[:1]))


def show(operand: Operand) -> str:
    """Return an integer or a name as PTX."""
    if isinstance(operand, Name):
        return f"{'!' * operand.negated}{operand.name}{f'+{operand.offset}' if operand.offset else ''}"
    return str(operand)
