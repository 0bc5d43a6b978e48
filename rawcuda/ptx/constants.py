"""Evaluates the literals and operators of PTX constant expressions, as ptxas does.

An integer has 64 bits, and is signed unless it is an `Unsigned`. A float is a double. Unlike C, PTX never
converts between the two. Every function here raises ValueError for an operand of the wrong type.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from rawcuda.ptx.source import parse_integer
from rawcuda.ptx.syntax import ExactFloat, Name


class Unsigned(int):
    """An integer of type `.u64`. It makes comparison, division and `>>` unsigned."""


def as_signed(value: int) -> int:
    return (int(value) + 2**63) % 2**64 - 2**63


def as_unsigned(value: int) -> Unsigned:
    return Unsigned(value % 2**64)


def _divide(left: Any, right: Any) -> Any:
    if isinstance(left, float):
        return left / right
    # PTX rounds a quotient towards zero, whereas Python rounds it down.
    return abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)


_OPERATORS_BY_PRECEDENCE: list[dict[str, Callable[[Any, Any], Any]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": operator.lshift, ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": operator.mod},
]
_BINARY = {symbol: function for level in _OPERATORS_BY_PRECEDENCE for symbol, function in level.items()}
_FLOAT_OPERATORS = {"+", "-", "*", "/", "==", "!=", "<", "<=", ">", ">="}

# An operator with a higher number binds more tightly.
PRECEDENCE = {symbol: number for number, level in enumerate(_OPERATORS_BY_PRECEDENCE) for symbol in level}
UNARY_OPERATORS = ("+", "-", "~", "!")
CASTS: dict[str, Callable[[int], int]] = {".s64": as_signed, ".u64": as_unsigned}


def parse_literal(token: str) -> int | float:
    """Return the value of a number. An integer is unsigned if it ends in `U` or is 2**63 or more."""
    prefix = token[:2].lower()
    if prefix in ("0f", "0d"):
        return ExactFloat.from_digits(token[2:])
    if prefix not in ("0x", "0b") and not token.removesuffix("U").isdigit():
        return float(token)
    value = parse_integer(token)
    return as_unsigned(value) if token.endswith("U") or value >= 2**63 else value


def apply_unary(symbol: str, value: object) -> int | float:
    if symbol == "!":
        return int(not require_integer(value))
    if symbol == "~":
        return as_unsigned(~require_integer(value))
    if isinstance(value, float):
        return -value if symbol == "-" else value
    number = require_integer(value)
    return _wrap_like(number, -number if symbol == "-" else number)


def apply_binary(symbol: str, left: object, right: object) -> int | float:
    result: int | float
    if isinstance(left, float) and isinstance(right, float) and symbol in _FLOAT_OPERATORS:
        result = _BINARY[symbol](left, right)
        return int(result) if isinstance(result, bool) else result
    a, b = require_integer(left), require_integer(right)
    if symbol in ("<<", ">>"):
        b &= 63
    elif symbol == "%" or isinstance(a, Unsigned) or isinstance(b, Unsigned):
        a, b = as_unsigned(a), as_unsigned(b)
    result = _BINARY[symbol](a, b)
    return int(result) if isinstance(result, bool) else _wrap_like(a, int(result))


def apply_mask(value: int, mask: int) -> int:
    """Return the bits of `value` that `mask` selects, shifted down. PTX writes this as `0xFF00(value)`."""
    return (value & mask) // (mask & -mask)


def require_integer(value: object) -> int:
    if isinstance(value, Name):
        raise ValueError(f"{value.name} is not a constant")
    if not isinstance(value, int):
        raise ValueError(f"expected an integer constant, got {value}")
    return value


def _wrap_like(operand: int, result: int) -> int:
    """Wrap a result to 64 bits, with the signedness of an operand."""
    return as_unsigned(result) if isinstance(operand, Unsigned) else as_signed(result)
