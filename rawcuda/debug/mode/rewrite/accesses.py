"""Says which memory an instruction reads or writes."""

from __future__ import annotations

import re
from typing import NamedTuple

from rawcuda.errors import ImageError
from rawcuda.ptx.syntax import Instruction, Memory, Name, Operand
from rawcuda.raw.kernel_checks import AccessKind

_KINDS = {
    "ld": AccessKind.READ,
    "ldu": AccessKind.READ,
    "st": AccessKind.WRITE,
    "atom": AccessKind.ATOMIC,
    "red": AccessKind.ATOMIC,
}
_SPACES = ("global", "shared", "local", "const", "param")
_TYPE = re.compile(r"(?:[bsuf]|bf|tf)(1|4|8|16|32|64|128)(x2)?")
_BULK_ALIGNMENT = 16


class Rows(NamedTuple):
    """The rows of a matrix that a warp loads or stores. Lane `i` checks row `i`.

    If `stride` is None, each lane has its own address. Otherwise all have that of the first row.
    """

    total: int
    stride: Operand | None = None  # This counts elements.
    element_bits: int = 0


class Access(NamedTuple):
    """One range of memory that an instruction uses."""

    kind: AccessKind
    space: str  # This is "global", "generic", "shared", "shared::cluster", "local" or "const".
    address: Memory
    nbytes: int | Name
    alignment: int
    # A `cp.async` may read fewer bytes than it writes. This operand is their number, or a predicate for none.
    source_size: Operand | None = None
    rows: Rows | None = None

    @property
    def writes(self) -> bool:
        return self.kind is not AccessKind.READ

    @property
    def is_wide(self) -> bool:
        """Whether the address has 64 bits. In the other state spaces, only the low 32 count."""
        return self.space in ("global", "generic")


def accesses_of(instruction: Instruction) -> list[Access]:
    """Return the accesses that debug mode checks. Raises ImageError for one that it cannot understand."""
    opcode, modifiers = instruction.opcode, instruction.modifiers
    addresses = [operand for operand in instruction.operands if isinstance(operand, Memory)]
    spaces = [word.removesuffix("::cta") for word in modifiers if word.startswith(_SPACES)] or ["generic"]
    if opcode in _KINDS:
        # An asynchronous store also signals a barrier, so skipping it would leave other threads waiting.
        if spaces[0].startswith("param") or {"async", "bulk"} & set(modifiers):
            return []
        if not addresses:
            raise ImageError(f"line {instruction.line} names an array's element, which cannot be checked")
        lanes = next((int(word[1]) for word in modifiers if word in ("v2", "v4", "v8")), 1)
        nbytes = _type_bits(instruction) // 8 * lanes
        return [Access(_KINDS[opcode], spaces[0], addresses[0], nbytes, nbytes)]
    if opcode == "cp" and len(spaces) == 2 and "tensor" not in modifiers:
        return _of_copy(instruction, spaces, addresses)
    if opcode in ("ldmatrix", "stmatrix") and "m8n8" in modifiers:
        kind = AccessKind.READ if opcode == "ldmatrix" else AccessKind.WRITE
        matrices = next(int(word[1]) for word in modifiers if word in ("x1", "x2", "x4"))
        return [Access(kind, spaces[0], addresses[0], 16, 16, rows=Rows(8 * matrices))]
    if opcode == "wmma" and addresses:
        return [_of_wmma(instruction, spaces[0], addresses[0])]
    return []


def _of_copy(instruction: Instruction, spaces: list[str], addresses: list[Memory]) -> list[Access]:
    """Return the source and the destination of a `cp.async`, a `cp.async.bulk` or a bulk reduction."""
    modifiers, (_, _, nbytes, *rest) = instruction.modifiers, instruction.operands
    assert isinstance(nbytes, int | Name)
    kind = AccessKind.ATOMIC if "reduce" in modifiers else AccessKind.WRITE
    if "bulk" in modifiers:
        alignment, source_size = _BULK_ALIGNMENT, None
    else:
        assert isinstance(nbytes, int)
        alignment, source_size = nbytes, rest[0] if len(rest) > ("L2::cache_hint" in modifiers) else None
    return [
        Access(AccessKind.READ, spaces[1], addresses[1], nbytes, alignment, source_size),
        Access(kind, spaces[0], addresses[0], nbytes, alignment),
    ]


def _of_wmma(instruction: Instruction, space: str, address: Memory) -> Access:
    modifiers = instruction.modifiers
    shape = next(filter(None, (re.fullmatch(r"m(\d+)n(\d+)k(\d+)", word) for word in modifiers)))
    m, n, k = map(int, shape.groups())
    height, width = (m, k) if "a" in modifiers else (k, n) if "b" in modifiers else (m, n)
    total, length = (height, width) if "row" in modifiers else (width, height)
    bits = _type_bits(instruction)
    stride = instruction.operands[2] if len(instruction.operands) > 2 else length
    kind, nbytes = AccessKind.READ if "load" in modifiers else AccessKind.WRITE, length * bits // 8
    return Access(kind, space, address, nbytes, min(nbytes, 16), rows=Rows(total, stride, bits))


def _type_bits(instruction: Instruction) -> int:
    found = next(filter(None, map(_TYPE.fullmatch, reversed(instruction.modifiers))), None)
    if found is None:
        raise ImageError(f"line {instruction.line} accesses memory with a type whose size is unknown")
    return int(found[1]) * (2 if found[2] else 1)
