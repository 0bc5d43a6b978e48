"""What the checks know about each instruction before it runs."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

from rawcuda.cpu.executor.checks.data_flow import DataFlow
from rawcuda.cpu.executor.code import BasicBlock
from rawcuda.cpu.executor.decoder import Decoder
from rawcuda.cpu.executor.lowering import Statement
from rawcuda.cpu.executor.program import Kernel, Program
from rawcuda.cpu.executor.registers import Register
from rawcuda.cpu.executor.scope import FrameVariable, Pointer, Routine
from rawcuda.ptx.syntax import Element, Name, Operand

LOADS = frozenset({"ld", "ldu"})

_cache: weakref.WeakKeyDictionary[Program, dict[Routine, dict[BasicBlock, list[CheckedOperation]]]]
_cache = weakref.WeakKeyDictionary()


class CheckedOperation:
    """One instruction, with the registers and variables that its operands name.

    `targets` has the first operand, and `sources` the others. A vector has an item for each element, and
    anything but a register or a variable is None.
    """

    def __init__(self, statement: Statement, last_uses: Sequence[Register]) -> None:
        decoder, self.guard, self.step, self.inputs = statement
        self.instruction = instruction = decoder.instruction
        self.opcode, self.modifiers = instruction.opcode, instruction.modifiers
        self.outputs, self.spread_unknown = decoder.writes, decoder.spread_unknown
        self.move_data = decoder.move_data or self.step
        self.moves_matrix = self.opcode in ("ldmatrix", "stmatrix", "wmma") and not self.spread_unknown
        self.registers = frozenset(decoder.reads + decoder.writes)
        self.last_uses = last_uses
        self.guard_register = decoder.reads[0] if self.guard else None
        self.targets = _resolve(decoder, instruction.operands[:1])
        self.sources = _resolve(decoder, instruction.operands[1:])
        self.names_variable = any(not isinstance(source, Register | None) for source in self.sources)
        # An indirect branch or call chooses where to go by this. It is the first operand that is not a list.
        names = [operand for operand in instruction.operands if isinstance(operand, Name)]
        self.destination = _resolve(decoder, names[:1])[0] if self.opcode in ("brx", "call") else None
        self.is_used = False  # Its result is not just passed on and then dropped.
        self.is_compared = False  # Its result may reach a comparison.
        self.is_expected_by_cas = False  # Its result may become the value that an `atom.cas` expects.


def operations_of(kernel: Kernel) -> dict[BasicBlock, list[CheckedOperation]]:
    """Return the operations of each basic block that a kernel can reach, with its terminator last."""
    known = _cache.setdefault(kernel.program, {})
    if kernel.routine not in known:
        known[kernel.routine] = _analyse(kernel)
    return known[kernel.routine]


def _analyse(kernel: Kernel) -> dict[BasicBlock, list[CheckedOperation]]:
    blocks: dict[BasicBlock, list[CheckedOperation]] = defaultdict(list)
    flow = DataFlow()
    for routine in kernel.routines:
        own: list[CheckedOperation] = []
        for block, statements in kernel.program.statements[routine].items():
            last_uses = [*(operation.last_uses for operation in block.operations), ()]
            blocks[block] = list(map(CheckedOperation, statements, last_uses))
            own += blocks[block]
            for statement in statements:
                flow.add(statement)
        _split_local_depot(own)
    used, compared, expected = map(flow.leading_to, (flow.used, flow.compared, flow.expected_by_cas))
    for operation in chain.from_iterable(blocks.values()):
        operation.is_used = not used.isdisjoint(operation.outputs)
        operation.is_compared = not compared.isdisjoint(operation.outputs)
        operation.is_expected_by_cas = not expected.isdisjoint(operation.outputs)
    return blocks


def _resolve(decoder: Decoder, operands: Iterable[Operand]) -> list[Pointer | None]:
    def find(part: Operand | Register) -> Pointer | None:
        if isinstance(part, Name | Element):
            symbol = decoder.scope.find(part.name if isinstance(part, Name) else part.array)
            if symbol is None and isinstance(part, Name):
                # This may be a part of a register, or one component of a vector register.
                symbol = decoder.scope.find(part.name.split(".")[0])
                symbol = decoder.resolve(part) if isinstance(symbol, list) else symbol
            return symbol if isinstance(symbol, Pointer) else None
        return part if isinstance(part, Register) else None

    return [find(part) for operand in operands for part in decoder.elements(operand)]


def _split_local_depot(operations: list[CheckedOperation]) -> None:
    """Recover the separate local variables that nvcc and clang merge into one, which they call the depot.

    They take the address of each as `add.u64 pointer, %SP, offset`, and use `add.s64` for all other sums. So
    those offsets are where the variables start. Each such instruction gets its variable as its source.
    """
    depots = (source for operation in operations for source in operation.sources)
    depot = next((v for v in depots if isinstance(v, FrameVariable) and "__local_depot" in v.name), None)
    if depot is None:
        return
    by_start: dict[int, list[CheckedOperation]] = defaultdict(list)
    for operation in operations:
        if operation.opcode == "add" and operation.modifiers == ("u64",):
            _, base, start = operation.instruction.operands
            if base in (Name("%SP"), Name("%SPL")) and isinstance(start, int) and 0 <= start < depot.nbytes:
                by_start[start].append(operation)
    for start, end in pairwise([*sorted(by_start), depot.nbytes]):
        for operation in by_start[start]:
            operation.sources[0] = depot._replace(offset=depot.offset + start, nbytes=end - start)
            operation.names_variable = True
