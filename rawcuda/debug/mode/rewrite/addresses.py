"""Computes all the addresses of a segment at its start, in new registers."""

from __future__ import annotations

from typing import NamedTuple

from rawcuda.debug.mode.rewrite.accesses import Access
from rawcuda.debug.mode.rewrite.emitter import Emitter
from rawcuda.debug.mode.rewrite.scopes import destinations, show
from rawcuda.debug.mode.rewrite.segments import Segment, constant_sum
from rawcuda.debug.mode.rewrite.sites import Site
from rawcuda.ptx.syntax import Instruction, Name, Operand


class Located(NamedTuple):
    """An access, in terms of registers that have their values at the start of its segment."""

    site: Site
    access: Access
    pointer: str
    offset: int
    nbytes: str  # This is a number or a register. It may be less than `access.nbytes`.
    condition: str | None  # The thread makes the access only if this predicate is true.


def locate_accesses(code: Emitter, segment: Segment) -> list[Located]:
    """Emit the arithmetic that leads to a segment's addresses, and return its accesses in order."""
    follower, located = _Follower(code, segment), []
    for step in segment.steps:
        located += [follower.locate(site, site.access) for site in step.sites if site.access]
        if step.is_pure:
            follower.compute(step.instruction)
    return located


class _Follower:
    """Follows a segment, and repeats its pure instructions. The compiler drops those that nothing needs."""

    def __init__(self, code: Emitter, segment: Segment) -> None:
        self._code = code
        self._renamed: dict[str, str] = {}
        self._sums = dict(segment.sums)

    def compute(self, instruction: Instruction) -> None:
        code, [target] = self._code, destinations(instruction)
        operation = ".".join([instruction.opcode, *instruction.modifiers])
        operands = map(self._operand, instruction.operands[1:])
        result = code.compute(code.scope.register_type(target) or "", operation, *operands)
        if found := constant_sum(instruction, code.scope):
            base, offset = self._as_sum(found[0])
            self._sums[result] = base, offset + found[1]
        self._renamed[target] = result

    def locate(self, site: Site, access: Access) -> Located:
        base, offset = self._as_sum(access.address.base or "")
        pointer = self._row_pointer(self._code.pointer(base, access), access)
        code, guard, size = self._code, site.instruction.guard, access.source_size
        conditions, nbytes = [self._operand(guard)] if guard else [], self._operand(access.nbytes)
        if access.rows and access.rows.total < 32:
            conditions.append(code.compute("pred", "setp.lt.u32", self._lane(), access.rows.total))
        if isinstance(size, Name) and code.scope.register_type(size.name) == "pred":
            conditions.append(self._operand(size._replace(negated=not size.negated)))
        elif size is not None:
            conditions.append(code.compute("pred", "setp.ne.u32", nbytes := self._operand(size), 0))
        return Located(site, access, pointer, offset + access.address.offset, nbytes, code.all_of(conditions))

    def _as_sum(self, name: str) -> tuple[str, int]:
        """Return a register's present value as another register plus a constant."""
        renamed = self._renamed.get(name, name)
        return self._sums.get(renamed, (renamed, 0))

    def _operand(self, operand: Operand) -> str:
        if isinstance(operand, Name):
            operand = operand._replace(name=self._renamed.get(operand.name, operand.name))
        return show(operand)

    def _row_pointer(self, pointer: str, access: Access) -> str:
        """Return the address of the matrix row that this lane checks, or else `pointer` itself."""
        if access.rows is None or access.rows.stride is None:
            return pointer
        code = self._code
        elements = code.compute("b64", "mul.wide.s32", self._lane(), self._operand(access.rows.stride))
        bits = code.compute("b64", "mul.lo.s64", elements, access.rows.element_bits)
        distance = code.compute("b64", "shr.s64", bits, 3)
        if access.is_wide:
            return code.compute("b64", "add.s64", pointer, distance)
        return code.compute("b32", "add.s32", pointer, code.compute("b32", "cvt.u32.u64", distance))

    def _lane(self) -> str:
        return self._code.compute("b32", "mov.u32", "%laneid")
