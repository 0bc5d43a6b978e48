"""Finds the kernel parameter or the variable that each pointer in a function came from.

PTX has no pointer type, so this is a data-flow analysis. It ignores control flow: a register's value is the
join of all that is ever assigned to it. Compilers give most registers a single assignment, so little is lost.
Wherever there is doubt, the answer is that the origin is unknown.
"""

from __future__ import annotations

import enum
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from rawcuda.debug.mode.rewrite.scopes import Scope, destinations, names_in
from rawcuda.ptx import Function, Parameter, Variable
from rawcuda.ptx.syntax import Instruction, Memory, Name, Operand


class ParameterWord(NamedTuple):
    """Eight bytes of a kernel's parameter, which is a pointer itself or a struct that holds one."""

    parameter: Parameter
    offset_in_parameter: int

    @property
    def offset(self) -> int:
        """The place of the word among all the kernel's packed parameters."""
        return self.parameter.offset + self.offset_in_parameter


# An int stands for the instruction that loaded a pointer from memory, whose object is therefore unknown.
Origin: TypeAlias = ParameterWord | Variable | Parameter | int | None
_Register: TypeAlias = tuple[int, str]


class _Kind(enum.IntEnum):
    """What a register may hold. Joining two kinds gives the later one."""

    ZERO = enum.auto()  # This may be a number or a null pointer.
    NUMBER = enum.auto()
    WORD = (
        enum.auto()
    )  # These are 64 bits from a parameter or from memory, which may or may not be a pointer.
    POINTER = enum.auto()
    # This was computed from pointers in some other way. It may be the distance between two objects, so adding
    # it to a pointer may rightly lead to another object.
    TAINTED = enum.auto()


class _Value(NamedTuple):
    """What is known about the values of a register."""

    kind: _Kind
    origin: Origin = None


_ZERO, _NUMBER, _TAINTED = _Value(_Kind.ZERO), _Value(_Kind.NUMBER), _Value(_Kind.TAINTED)
# An `and` with a constant below this takes a few low bits, and one with a negative constant rounds down.
_MAX_LOW_MASK = 1 << 16


class Origins:
    """The origins of the pointers in one function. `code` has its instructions, each with its scope."""

    def __init__(self, function: Function, code: Sequence[tuple[Instruction, Scope]]) -> None:
        self._function, self._code = function, code
        self._users = defaultdict[_Register, list[int]](list)
        for index, (instruction, scope) in enumerate(code):
            bases = [o.base for o in instruction.operands if isinstance(o, Memory) and o.base]
            for name in (*names_in(instruction.operands[1:]), *bases):
                self._users[_register(name, scope)].append(index)
        self._pointer_words: set[ParameterWord] = set()
        self._solve()
        # A parameter that is converted with `cvta` is a pointer wherever else it is used, too.
        converted = (self._value(i.operands[1], scope) for i, scope in code if i.opcode == "cvta")
        self._pointer_words = {v.origin for v in converted if v and isinstance(v.origin, ParameterWord)}
        if self._pointer_words:
            self._solve()

    def of(self, address: Memory, scope: Scope) -> Origin:
        """Return where the pointer in an address operand came from."""
        value = self._value(Name(address.base), scope) if address.base else None
        return value.origin if value else None

    def _solve(self) -> None:
        self._values: dict[_Register, _Value] = {}
        waiting, is_waiting = deque(range(len(self._code))), [True] * len(self._code)
        while waiting:
            index = waiting.popleft()
            is_waiting[index], (instruction, scope) = False, self._code[index]
            for position, name in enumerate(destinations(instruction)):
                register = _register(name, scope)
                old, result = self._values.get(register), self._result(index, position)
                if result and (new := _join(old, result) if old else result) != old:
                    self._values[register] = new
                    for user in self._users[register]:
                        if not is_waiting[user]:
                            is_waiting[user] = True
                            waiting.append(user)

    def _value(self, operand: Operand, scope: Scope) -> _Value | None:
        """Return what is known about an operand, or None if nothing has been assigned to it yet."""
        if not isinstance(operand, Name):
            inputs = [self._value(Name(name), scope) for name in names_in([operand])]
            return _ZERO if operand == 0 else _mixed([value for value in inputs if value])
        declared = scope.find(operand.name.partition(".")[0])
        if declared is None:
            return _NUMBER  # This is a special register, or a function.
        if isinstance(declared, Parameter):
            is_address = declared.space == "param" and not operand.offset
            return _Value(_Kind.POINTER, declared) if is_address else _Value(_Kind.WORD)
        if declared.space != "reg":
            return _Value(_Kind.POINTER, declared)
        return _Value(_Kind.WORD) if declared.shape else self._values.get(_register(operand.name, scope))

    def _result(self, index: int, position: int) -> _Value | None:
        """Return the value that an instruction gives one of its destinations."""
        instruction, scope = self._code[index]
        opcode, modifiers, (target, *operands) = (
            instruction.opcode,
            instruction.modifiers,
            instruction.operands,
        )
        if opcode == "call" or any(isinstance(operand, Memory) for operand in operands):
            return self._loaded(index, position)
        if opcode in ("setp", "set", "rem", "isspacep"):
            return _NUMBER
        values = [value for operand in operands if (value := self._value(operand, scope))]
        if len(values) < len(operands):
            return None
        constant = next((operand for operand in operands if isinstance(operand, int)), None)
        match opcode if isinstance(target, Name) else "":
            case "mov":
                return values[0]
            case "cvta":
                return values[0]._replace(kind=max(values[0].kind, _Kind.POINTER))
            case "cvt" if values[0].kind is _Kind.POINTER or all(word.endswith("64") for word in modifiers):
                return values[0]
            case "add":
                return _sum(*values)
            case "mad":
                return _sum(_mixed(values[:2]), values[2])
            case "sub":
                return _difference(*values)
            case "selp" | "slct" | "min" | "max":
                return _join(*values[:2])
            case "or" | "xor" if min(value.kind for value in values) <= _Kind.NUMBER:
                return _sum(*values)
            case "and" if constant is not None and 0 <= constant < _MAX_LOW_MASK:
                return _NUMBER
            case "and" if constant is not None and -_MAX_LOW_MASK <= constant < 0:
                return reduce(_sum, values)
        return _mixed(values)

    def _loaded(self, index: int, position: int) -> _Value | None:
        instruction, scope = self._code[index]
        if instruction.opcode != "call" and instruction.modifiers[-1] not in ("b64", "u64", "s64"):
            return _NUMBER
        address = instruction.operands[-1]
        is_parameter = any(word.startswith("param") for word in instruction.modifiers)
        if self._function.is_kernel and is_parameter and isinstance(address, Memory) and address.base:
            if (base := self._value(Name(address.base), scope)) is None:
                return None
            # Only the parameter's own address, or a plain copy of it, says which word is loaded.
            if isinstance(base.origin, Parameter):
                word = ParameterWord(base.origin, address.offset + 8 * position)
                is_pointer = word in self._pointer_words or word.parameter.target_alignment
                if word.offset % 8 == 0:
                    return _Value(_Kind.POINTER if is_pointer else _Kind.WORD, word)
        return _Value(_Kind.WORD, index)


def _register(name: str, scope: Scope) -> _Register:
    """Return a key for a register. Inner scopes may declare others of the same name."""
    return id(scope.find(name)), name


def _join(first: _Value, second: _Value) -> _Value:
    if _ZERO in (first, second):
        return second if first == _ZERO else first
    return _Value(max(first.kind, second.kind), first.origin if first.origin == second.origin else None)


def _sum(first: _Value, second: _Value) -> _Value:
    smaller, larger = sorted((first, second), key=lambda value: value.kind)
    if isinstance(larger.origin, Parameter):
        return _Value(_Kind.POINTER)  # This points somewhere among the parameters.
    return larger if smaller.kind < larger.kind else _Value(larger.kind)


def _difference(first: _Value, second: _Value) -> _Value:
    if second.kind < _Kind.POINTER:
        return _sum(first, _Value(second.kind))
    return _NUMBER if first == second and first.origin is not None else _TAINTED


def _mixed(inputs: Sequence[_Value]) -> _Value:
    """Return the result of arithmetic that does not keep a pointer, such as a product."""
    return _TAINTED if any(value.kind >= _Kind.POINTER for value in inputs) else _NUMBER
