"""Reads operands, initialisers and the constant expressions in both."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

from rawcuda.ptx.source import Source, integer
from rawcuda.ptx.syntax import ExactFloat, Group, Memory, Name, Operand

MAX_NESTING = 100

_TOKEN = re.compile(
    r"""0[fF][0-9a-fA-F]{8} | 0[dD][0-9a-fA-F]{16} | 0[xX][0-9a-fA-F]+U? | 0[bB][01]+U?
      | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?U? | [%$\w][$\w.]* | << | >> | [<>=!]= | && | \|\| | \S""",
    re.VERBOSE,
)


def _divide(left: Any, right: Any) -> Any:
    if isinstance(left, float) or isinstance(right, float):
        return left / right
    return abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)


_LOOSEST_FIRST: list[dict[str, Callable[[Any, Any], Any]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << (right & 63), ">>": lambda left, right: left >> (right & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda left, right: left % 2**64 % (right % 2**64)},
]
_BINARY = {sign: (rank, apply) for rank, signs in enumerate(_LOOSEST_FIRST) for sign, apply in signs.items()}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "+": operator.pos,
    "-": operator.neg,
    "~": operator.invert,
    "!": lambda value: value._replace(negated=True) if isinstance(value, Name) else int(not value),
}


def read_operands(source: Source, start: int, end: int, *, is_call: bool = False) -> tuple[Operand, ...]:
    """The comma-separated operands between two positions."""
    reader = _Reader(_TOKEN.findall(source.code, start, end), is_call)
    try:
        return reader.operands_until("")
    except (ValueError, TypeError, ArithmeticError) as error:
        raise source.error(start, f"cannot read the operands: {error}") from None


class _Reader:
    def __init__(self, tokens: list[str], is_call: bool) -> None:
        self._tokens = ["", *reversed(tokens)]
        self._brackets = {"{": "}", "(": ")"} if is_call else {"{": "}"}
        self._depth = 0

    def operands_until(self, closer: str) -> tuple[Operand, ...]:
        items = []
        if self._tokens[-1] != closer:
            items.append(self._nested(self._operand))
            while self._accept(","):
                items.append(self._nested(self._operand))
        self._expect(closer)
        return tuple(items)

    def _operand(self) -> Operand:
        value: Operand
        if (opener := self._tokens[-1]) in self._brackets:
            value = Group(self._tokens.pop(), self.operands_until(self._brackets[opener]))
        elif self._accept("["):
            address, *further = self.operands_until("]")
            base, offset = address[:2] if isinstance(address, Name) else (None, operator.index(address))  # type: ignore[arg-type]
            return Memory(base, offset, tuple(further))
        else:
            value = self._expression()
        return Group("|", (value, self._term())) if self._accept("|") else value

    def _expression(self) -> Any:
        value = self._binary(0)
        if self._accept("?"):
            chosen = self._nested(self._expression)
            self._expect(":")
            other = self._nested(self._expression)
            return chosen if value else other
        return value

    def _binary(self, loosest: int) -> Any:
        left = self._term()
        while (sign := self._tokens[-1]) in _BINARY and _BINARY[sign][0] >= loosest:
            rank, apply = _BINARY[sign]
            if isinstance(left, Name) and sign not in ("+", "-"):
                break
            self._tokens.pop()
            right = self._nested(self._binary, rank + 1)
            if isinstance(right, Name):
                raise ValueError(f"{right.name} is not a constant")
            if isinstance(left, Name):
                left = left._replace(offset=apply(left.offset, operator.index(right)))
            else:
                left = _wrapped(apply(left, right))
        return left

    def _term(self) -> Any:
        token = self._tokens[-1]
        if not (token in _UNARY or token == "(" or re.match(r"[%$\w]|\.\d", token)):
            raise ValueError(f"unexpected {token!r}" if token else "they end too soon")
        self._tokens.pop()
        if token in _UNARY:
            return _UNARY[token](self._nested(self._term))
        if token == "(":
            return self._until(")")
        if token[0].isdigit() or token[0] == ".":
            number = _number(token)
            return masked(self._until(")"), operator.index(number)) if self._accept("(") else number  # type: ignore[arg-type]
        if token == "generic" and self._accept("("):
            if not isinstance(target := self._until(")"), Name):
                raise ValueError("generic() takes a name")
            return target._replace(generic=True)
        if token == "WARP_SZ":
            return 32
        return Name(token, element=operator.index(self._until("]"))) if self._accept("[") else Name(token)

    def _until(self, closer: str) -> Any:
        value = self._nested(self._expression)
        self._expect(closer)
        return value

    def _nested(self, read: Callable[..., Any], *arguments: int) -> Any:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ValueError(f"they nest more than {MAX_NESTING} deep")
        value = read(*arguments)
        self._depth -= 1
        return value

    def _accept(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._tokens.pop())

    def _expect(self, token: str) -> None:
        if not self._accept(token) and (token or self._tokens):
            found = self._tokens[-1]
            raise ValueError(f"unexpected {found!r}" if found else f"{token!r} is missing")


def _number(token: str) -> int | float:
    prefix, digits = token[:2].lower(), token.removesuffix("U")
    if prefix in ("0f", "0d"):
        return ExactFloat.from_digits(token[2:])
    return integer(token) if prefix in ("0x", "0b") or digits.isdigit() else float(token)


def _wrapped(value: int | float) -> int | float:
    """Integer expressions have 64 bits."""
    return value if isinstance(value, float) else (value + 2**63) % 2**64 - 2**63


def masked(value: Name | int, mask: int) -> Name | int:
    """The bits that a mask picks, shifted down. For a name, that waits until it has an address."""
    return value._replace(mask=mask) if isinstance(value, Name) else (value & mask) // (mask & -mask)
