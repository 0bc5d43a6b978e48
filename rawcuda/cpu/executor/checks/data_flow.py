"""Finds what the result of a load or an atomic may be used for, which tells a flag from ordinary data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from rawcuda.cpu.executor.arguments import FrameSlot, RegisterSlot, Slot
from rawcuda.cpu.executor.decoder import Decoder
from rawcuda.cpu.executor.lowering import Statement
from rawcuda.cpu.executor.scope import FrameVariable, Routine, registers_of
from rawcuda.ptx.syntax import Group, Memory, Name, Operand


class DataFlow:
    """Which places each value is computed from, in any order of the instructions.

    A place is a register, or a variable in a function's frame. Unoptimised code passes everything through
    those, and wraps each atomic in a function.
    """

    def __init__(self) -> None:
        self.used: list[Hashable] = []
        self.compared: list[Hashable] = []
        self.expected_by_cas: list[Hashable] = []
        self._sources: dict[Hashable, list[Hashable]] = defaultdict(list)

    def add(self, statement: Statement) -> None:
        decoder, inputs = statement.decoder, statement.inputs
        opcode, operands = decoder.opcode, decoder.instruction.operands
        if opcode == "call":
            self._add_call(decoder)
        elif opcode == "st" and (variables := _places(decoder, operands[0])):
            self._connect(variables, inputs)
        elif opcode == "ld" and (variables := _places(decoder, operands[1])):
            self._connect(decoder.writes, variables)
        elif opcode == "mov":
            self._connect(decoder.writes, inputs)
        else:
            self.used += inputs
            if not any(isinstance(operand, Memory) for operand in operands):
                self._connect(decoder.writes, inputs)
        if opcode in ("setp", "set"):
            self.compared += inputs
        if "cas" in decoder.instruction.modifiers and operands[2:]:
            self.expected_by_cas += _places(decoder, operands[2])

    def leading_to(self, places: Iterable[Hashable]) -> set[Hashable]:
        """Return some places, and all that their values may be computed from."""
        found: set[Hashable] = set()
        frontier = list(places)
        while frontier:
            if (place := frontier.pop()) not in found:
                found.add(place)
                frontier += self._sources.get(place, ())
        return found

    def _connect(self, targets: Iterable[Hashable], sources: Iterable[Hashable]) -> None:
        for target in targets:
            self._sources[target] += sources

    def _add_call(self, decoder: Decoder) -> None:
        operands = list(decoder.instruction.operands)
        results = first.items if isinstance(first := operands[0], Group) else ()
        name, *rest = operands[isinstance(first, Group) :]
        arguments = rest[0].items if rest and isinstance(rest[0], Group) else ()
        callee = decoder.scope.find(name.name) if isinstance(name, Name) else None
        if not isinstance(callee, Routine) or not callee.declaration.has_body:
            self.used += (place for argument in arguments for place in _places(decoder, argument))
            for function in (
                decoder.module.functions_by_address.values() if not isinstance(callee, Routine) else ()
            ):
                # A call through a pointer may return any function's result, and use it for anything.
                returned = [place for slot in function.results for place in _places_of_slot(function, slot)]
                self.used += returned
                self.compared += returned
            return
        for argument, parameter in zip(arguments, callee.parameters, strict=False):
            self._connect(_places_of_slot(callee, parameter), _places(decoder, argument))
        for target, result in zip(results, callee.results, strict=False):
            self._connect(_places(decoder, target), _places_of_slot(callee, result))


def _places(decoder: Decoder, operand: Operand) -> list[Hashable]:
    """Return the registers that an operand names, or the variable in the frame that it names or addresses."""
    if isinstance(operand, Memory) and operand.base in ("%SP", "%SPL"):
        return [(decoder.routine, "depot", operand.offset)]
    name = (
        operand.base if isinstance(operand, Memory) else operand.name if isinstance(operand, Name) else None
    )
    symbol = decoder.scope.find(name) if name else None
    if isinstance(symbol, FrameVariable) and symbol.space == "param":
        return [(decoder.routine, symbol.offset // 8)]
    return [*registers_of(symbol)] if symbol and isinstance(operand, Name) else []


def _places_of_slot(routine: Routine, slot: Slot) -> list[Hashable]:
    if isinstance(slot, FrameSlot):
        return [(routine, slot.words.start)]
    return [*slot.registers] if isinstance(slot, RegisterSlot) else []
