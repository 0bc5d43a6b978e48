"""Builds short pieces of PTX that compute addresses and bounds."""

from __future__ import annotations

from typing import NamedTuple

from rawcuda.debug.mode.rewrite.accesses import Access
from rawcuda.debug.mode.rewrite.scopes import Scope
from rawcuda.debug.mode.rewrite.sites import DYNAMIC_SHARED, PREFIX
from rawcuda.ptx import Variable

# With clusters, the top byte of a shared address is the block's rank.
SHARED_OFFSET_MASK = 0xFF_FFFF


class ModuleFacts(NamedTuple):
    """What the generated code needs to know about its module."""

    slot_space: str  # This is the state space of the array of slots.
    reserved_shared_bytes: int  # The system may put this much after a block's own shared memory.
    records_footprint: bool


def is_dynamic_shared(variable: Variable) -> bool:
    """Return whether a variable stands for the dynamic shared memory, whatever length it is declared with."""
    return variable.space == "shared" and (variable.linkage == "extern" or not variable.nbytes)


class Emitter:
    """Collects instructions, and the new registers that they use. `str()` gives them as one block."""

    def __init__(self, scope: Scope, facts: ModuleFacts) -> None:
        self.scope, self.facts = scope, facts
        self._lines: list[str] = []
        self._types: dict[str, str] = {}
        self._known: dict[tuple[object, ...], str] = {}

    def __str__(self) -> str:
        declarations = (f".reg .{type_name} {name};" for name, type_name in self._types.items())
        return " ".join(["{", *declarations, *self._lines, "}"])

    def add(self, line: str, *, only_if: str | None = None) -> None:
        self._lines.append(f"@{only_if} {line}" if only_if else line)

    def register(self, type_name: str) -> str:
        """Return a new register of a PTX type."""
        self._types[name := f"{PREFIX}_{len(self._types)}"] = type_name
        return name

    def compute(self, type_name: str, operation: str, *operands: object) -> str:
        """Return a register that holds the result of an instruction, such as `add.s64`, on some operands."""
        if (key := (operation, *operands)) not in self._known:
            self._known[key] = result = self.register(type_name)
            self.add(f"{operation} {', '.join(map(str, (result, *operands)))};")
        return self._known[key]

    def all_of(self, predicates: list[str]) -> str | None:
        """Return a predicate that is true if all the given ones are, or None if there are none."""
        plain = [self.compute("pred", "not.pred", p[1:]) if p.startswith("!") else p for p in predicates]
        result = plain.pop() if plain else None
        for predicate in plain:
            result = self.compute("pred", "and.pred", result, predicate)
        return result

    def pointer(self, base: str | None, access: Access) -> str:
        """Return a register or a variable's address as a register, in the width and space of an access."""
        bits = 64 if access.is_wide else 32
        declared = self.scope.find(base) if base else None
        if declared and declared.space != "reg":
            operation = f"cvta.{declared.space}.u64" if access.space == "generic" else f"mov.u{bits}"
            return self.compute(f"b{bits}", operation, base)
        type_name = self._types.get(base or "") or (declared.type if declared else f"b{bits}")
        if type_name.endswith(str(bits)):
            return base or self.compute(f"b{bits}", f"mov.u{bits}", 0)
        return self.compute(f"b{bits}", f"cvt.u{bits}.u{type_name[1:]}", base)

    def size_of(self, variable: Variable, access: Access) -> int | str:
        """Return how many bytes of a variable an access may use, as a number or a 32-bit register."""
        if access.writes and variable.space == "const":
            return 0
        if is_dynamic_shared(variable):
            return self.compute("b32", "mov.u32", "%dynamic_smem_size")
        return variable.nbytes or 0

    def shared_memory_end(self) -> str:
        """Return the shared address at which the block's shared memory ends."""
        start = self.compute("b32", "mov.u32", DYNAMIC_SHARED)
        end = self.compute("b32", "add.u32", start, self.compute("b32", "mov.u32", "%dynamic_smem_size"))
        return self.compute("b32", "add.u32", end, self.facts.reserved_shared_bytes)

    def shared_memory_bounds(self) -> tuple[str, str]:
        """Return the shared address at which the block's shared memory starts, and its size."""
        end = self.shared_memory_end()
        start = self.compute("b32", "and.b32", end, ~SHARED_OFFSET_MASK)
        return start, self.compute("b32", "and.b32", end, SHARED_OFFSET_MASK)
