"""Finds the threads that run a load and then discard its value. Such a read cannot race.

If a Triton program has more threads than elements, as it always has for a scalar, several threads load each
element. All compute a result, and a predicate on `threadIdx` lets only one of them store it. So `x[0] += 1`
is correct, although nothing orders that store with the other threads' loads.

A set of threads is an int here, with one bit for each rank in a block.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from rawcuda.cpu.executor.batch import Batch, LaunchState
from rawcuda.cpu.executor.checks.operations import CheckedOperation
from rawcuda.cpu.executor.decoder import CONVERGING, TERMINATORS
from rawcuda.cpu.executor.registers import Register
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Memory, Name

_INDEX_ARITHMETIC = frozenset({"mov", "and", "or", "xor", "not", "shl", "shr", "bfe", "setp"})
_STORES = frozenset({"st", "atom", "red"})
_WITHIN_WARP = frozenset({"shfl", "vote", "redux", "match"})
_PRIVATE = frozenset({"ld", "bra", "brx", "ret", "exit"})  # No other thread can see that one has run.


def find_users(operations: Sequence[CheckedOperation], launch: LaunchState) -> dict[CheckedOperation, Lanes]:
    """For each load that some threads of a block discard, return which ranks may use its value.

    `operations` are those of a kernel's own body. A value that is passed to a function counts as used.
    """
    if not any(operation.guard and operation.opcode in _STORES for operation in operations):
        return {}
    count = launch.threads_per_block
    everyone = (1 << count) - 1
    users, found = _trace_uses(operations, _find_enabled(operations, launch), everyone), {}
    for load in (operation for operation in operations if operation.opcode == "ld"):
        ranks = functools.reduce(operator.or_, (users[register] for register in load.outputs), 0)
        if 0 < ranks < everyone:
            found[load] = np.array([ranks >> rank & 1 for rank in range(count)], bool)
    return found


def _find_enabled(operations: Sequence[CheckedOperation], launch: LaunchState) -> dict[Register | None, int]:
    """Return the threads in which a predicate can be true, for each that `threadIdx.x` limits."""
    writes = Counter(register for operation in operations for register in operation.outputs)
    block = ActiveThreads(Batch(launch, range(1)), 0, np.arange(launch.threads_per_block))
    enabled: dict[Register | None, int] = {}
    for operation in operations:
        if operation.opcode not in _INDEX_ARITHMETIC or operation.guard or len(operation.outputs) != 1:
            continue
        (result,), operands = operation.outputs, operation.instruction.operands[1:]
        if writes[result] > 1:
            continue
        names = [operand for operand in operands if not isinstance(operand, int)]
        is_from_registers = len(names) == len(operation.inputs)
        if names == [Name("%tid.x")] or (is_from_registers and block.keys() >= set(operation.inputs)):
            operation.step(block)
            if result.dtype == bool:
                bits = np.packbits(block.broadcast(block[result]), bitorder="little")
                enabled[result] = int.from_bytes(bits.tobytes(), "little")
        elif operation.opcode == "and":
            for register in operation.inputs:
                if register in enabled and Name(register.name) in names:  # It is not negated.
                    enabled[result] = enabled.get(result, -1) & enabled[register]
    return enabled


def _trace_uses(
    operations: Sequence[CheckedOperation], enabled: dict[Register | None, int], everyone: int
) -> dict[Register, int]:
    """Return the threads in which each register may affect memory or another warp."""
    computed_by: dict[Register, list[CheckedOperation]] = defaultdict(list)
    pending: list[tuple[CheckedOperation, int]] = []
    private: list[CheckedOperation] = []
    active = 0
    for operation in operations:
        if _only_computes(operation):
            for register in operation.outputs:
                computed_by[register].append(operation)
        elif operation.opcode in _PRIVATE or "local" in operation.modifiers:
            private.append(operation)
        else:
            guard = operation.instruction.guard
            ranks = everyone if guard and guard.negated else enabled.get(operation.guard_register, everyone)
            pending.append((operation, ranks))
            active |= ranks
    # A branch or an address counts as a use, except in a thread that never has an effect on anything.
    if any(operation.opcode in _WITHIN_WARP for operation in operations):
        active = _whole_warps(active)
    pending += ((operation, active) for operation in private)

    users: dict[Register, int] = defaultdict(int)
    while pending:
        operation, ranks = pending.pop()
        ranks = (_whole_warps(ranks) if operation.opcode in _WITHIN_WARP else ranks) & everyone
        for register in filter(None, (*operation.inputs, operation.guard_register)):
            if ranks & ~users[register]:
                users[register] |= ranks
                pending += ((source, ranks) for source in computed_by[register])
    return users


def _whole_warps(ranks: int) -> int:
    warps = (0xFFFF_FFFF << first for first in range(0, ranks.bit_length(), 32))
    return sum(warp for warp in warps if warp & ranks)


def _only_computes(operation: CheckedOperation) -> bool:
    """Return whether an instruction's only effect is on registers of its own warp."""
    if operation.opcode in TERMINATORS or operation.opcode in CONVERGING:
        return operation.opcode in _WITHIN_WARP
    operands = operation.instruction.operands
    return bool(operation.outputs) and not any(isinstance(operand, Memory) for operand in operands)
