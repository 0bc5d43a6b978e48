"""A module's symbol table. It gives functions and static variables their addresses and initial values."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor.arguments import Slot
from rawcuda.cpu.executor.code import BasicBlock
from rawcuda.cpu.executor.errors import InvalidPtxError
from rawcuda.cpu.executor.scope import OpaqueVariable, Routine, Scope, SharedVariable, StaticVariable
from rawcuda.cpu.executor.types import DTYPES, element_bytes, literal_array
from rawcuda.cpu.memory import Region
from rawcuda.ptx import Description, Variable
from rawcuda.ptx.constants import apply_mask
from rawcuda.ptx.syntax import Instruction, Name

# Shared variables are this far apart, so that an access beyond the end of one does not land in the next.
_SHARED_STRIDE = 1 << 19
DYNAMIC_SHARED = SharedVariable("the dynamic shared memory", _SHARED_STRIDE, 0)
RESERVED_SHARED = SharedVariable(
    "the shared memory reserved for cooperative groups", 2 * _SHARED_STRIDE, 1024
)

_FIRST_FUNCTION_ADDRESS = 0x1000


class CallSite(NamedTuple):
    """A `call` instruction, with what a `ret` needs in order to return to it."""

    instruction: Instruction
    results: list[Slot]
    next_block: BasicBlock


class ModuleSymbols:
    """What all functions of one module share, both while they are lowered and while they run."""

    def __init__(self, description: Description, allocate: Callable[[Variable], Region]) -> None:
        self.description = description
        self.scope = Scope()
        self.call_sites: list[CallSite] = []  # The CALLER register holds an index into this.
        self.block_ranks = itertools.count()
        self.next_shared_address = 3 * _SHARED_STRIDE
        self._allocate = allocate
        self._uninitialised: list[tuple[Variable, Region, Scope]] = []

        # An alias gives one function two names, and both must have the same address.
        declared = {**description.functions.by_symbol, **description.kernels.by_symbol}
        addresses = itertools.count(_FIRST_FUNCTION_ADDRESS, 16)
        routines = {function: Routine(function, next(addresses)) for function in declared.values()}
        self.scope.symbols.update({name: routines[function] for name, function in declared.items()})
        self.scope.symbols["%reserved_smem_offset_1"] = RESERVED_SHARED
        defined = [routine for routine in routines.values() if routine.declaration.has_body]
        self.kernels = {r.declaration.name: r for r in defined if r.declaration.is_kernel}
        self.functions_by_address = {r.address: r for r in defined if not r.declaration.is_kernel}

    def declare(self, variable: Variable, scope: Scope) -> Region | None:
        """Add a variable that is not private to a thread to a scope.

        Return its memory if it is a global or a constant that this module defines.
        """
        name, size = variable.name, element_bytes(variable)
        if variable.type.endswith("ref") or variable.space == "tex":
            scope.symbols[name] = OpaqueVariable()
        elif variable.space == "shared" and not variable.nbytes:
            scope.symbols[name] = DYNAMIC_SHARED._replace(element_bytes=size)
        elif variable.space == "shared" and variable.nbytes:
            label = f"shared variable {variable.source_name!r}"
            scope.symbols[name] = SharedVariable(label, self.next_shared_address, variable.nbytes, size)
            self.next_shared_address += _SHARED_STRIDE
        elif variable.space in ("global", "const") and variable.nbytes and variable.linkage != "extern":
            region = self._allocate(variable)
            scope.symbols[name] = StaticVariable(region.start, size)
            self._uninitialised.append((variable, region, scope))
            return region
        return None

    def write_initial_values(self) -> None:
        """Initialise all declared variables. This comes last, since a value may be another's address."""
        for variable, region, scope in self._uninitialised:
            values = [_evaluate(value, variable, scope) for value in variable.initializer or ()]
            data = _encode(values, variable.type)[: region.nbytes]
            content = region.bytes_at(region.start, region.nbytes)
            content[:] = 0
            content[: len(data)] = np.frombuffer(data, np.uint8)


def _evaluate(value: int | float | Name, variable: Variable, scope: Scope) -> int | float:
    if not isinstance(value, Name):
        return value
    target = scope.find(value.name)
    if not isinstance(target, StaticVariable | Routine):
        raise InvalidPtxError(f"Unknown symbol '{value.name}' in the initialiser of {variable.name}")
    if isinstance(target, Routine):
        target.is_address_taken = True
    address = target.address + value.offset
    return address if value.mask is None else apply_mask(address, value.mask)


def _encode(values: list[int | float], ptx_type: str) -> bytes:
    if ptx_type in ("b8", "u8", "s8"):
        # Compilers write every large table as bytes, so this case must be quick.
        return bytes(int(value) % 256 for value in values)
    if ptx_type == "b128":
        # A constant has only 64 bits, and ptxas fills the rest with zeros.
        return b"".join((int(value) % 2**64).to_bytes(16, "little") for value in values)
    return b"".join(literal_array(value, DTYPES[ptx_type]).tobytes() for value in values)
