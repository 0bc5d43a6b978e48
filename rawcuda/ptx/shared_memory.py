"""Finds out whether a kernel cannot work without dynamic shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from rawcuda.ptx.description import Description, Function, body_of
from rawcuda.ptx.syntax import Block, Group, Instruction, Label, Memory, Name, Operand
from rawcuda.ptx.variables import Variable

# These instructions compute an address from another.
_ADDRESS_ARITHMETIC = {"add", "cvt", "cvta", "mad", "mov", "sub"}


def needs_dynamic_shared_memory(kernel: Function, module: Description) -> bool:
    """Return whether the kernel's own body accesses an `.extern .shared` array whatever its arguments are.

    An access that a branch can skip does not count, since an argument may turn it off. The exception is a
    branch that depends on the block's index, such as the usual `if (i >= n) return`, which some threads get
    past.
    """
    statements = list(_flattened(body_of(kernel)))
    declared = [*module.globals.by_symbol.values(), *(s for s in statements if isinstance(s, Variable))]
    addresses = {variable.name for variable in declared if variable.space == "shared" and not variable.nbytes}
    indices = {"%ctaid.x", "%ctaid.y", "%ctaid.z"}  # This grows to hold the registers that depend on them.
    passed_labels, skipped_to = set[str](), set[str]()
    for statement in statements:
        if isinstance(statement, Label):
            passed_labels.add(statement.name)
            skipped_to.discard(statement.name)
        if not isinstance(statement, Instruction):
            continue
        opcode, operands = statement.opcode, statement.operands
        is_optional = bool(skipped_to) or (
            statement.guard is not None and statement.guard.name not in indices
        )
        written, read = set(_names(operands[:1])), set(_names(operands[1:]))
        if (
            "%dynamic_smem_size" in read
            or opcode == "brx"
            or (opcode in ("ret", "exit") and statement.guard and is_optional)
        ):
            return False
        if opcode == "bra":
            skipped_to |= written - passed_labels if is_optional else set()
        elif not is_optional and any(isinstance(o, Memory) and o.base in addresses for o in operands):
            return True
        elif opcode in _ADDRESS_ARITHMETIC and read & addresses:
            addresses |= written
        elif read <= indices if "pred" in statement.modifiers else read & indices:
            indices |= written
    return False


def _flattened(block: Block) -> Iterator[object]:
    for statement in block.statements:
        yield from _flattened(statement) if isinstance(statement, Block) else [statement]


def _names(operands: tuple[Operand, ...]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, Name):
            yield operand.name
        elif isinstance(operand, Group):
            yield from _names(operand.items)
