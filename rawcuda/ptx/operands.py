"""Parses the operands of instructions and the values of initialisers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from rawcuda.ptx import constants
from rawcuda.ptx.constants import CASTS, PRECEDENCE, UNARY_OPERATORS, Unsigned, as_signed, require_integer
from rawcuda.ptx.source import Source
from rawcuda.ptx.syntax import MAX_NESTING, Element, Group, Memory, Name, Operand

_TOKEN = re.compile(
    r"""0[fF][0-9a-fA-F]{8} | 0[dD][0-9a-fA-F]{16} | 0[xX][0-9a-fA-F]+U? | 0[bB][01]+U?
      | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?U? | [%$\w.][$\w.]* | << | >> | [<>=!]= | && | \|\| | \S""",
    re.VERBOSE,
)
_NUMBER_START = re.compile(r"\.?\d")
_NAME_START = re.compile(r"[%$\w]")
_END = ""


def read_operands(source: Source, start: int, end: int, *, is_call: bool = False) -> tuple[Operand, ...]:
    """Parse the comma-separated operands between two positions, and evaluate their constant expressions.

    Raises ImageError if they are not valid PTX.
    """
    parser = _OperandParser(_TOKEN.findall(source.code, start, end), is_call)
    try:
        return parser.operands_until(_END)
    except (ValueError, ArithmeticError) as error:
        raise source.error(start, f"cannot read the operands: {error}") from None


class _OperandParser:
    """A recursive-descent parser over a list of tokens. It raises ValueError for a syntax error."""

    def __init__(self, tokens: list[str], is_call: bool) -> None:
        self._tokens = [_END, *reversed(tokens)]  # The next token is the last, so that pop() takes it.
        self._is_call = is_call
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
        if self._accept("{"):
            value: Operand = Group("{", self.operands_until("}"))
        elif self._is_call and self._depth == 1 and self._accept("("):
            # Only a call's outermost parentheses make a list. Those inside it belong to expressions.
            return Group("(", self.operands_until(")"))
        elif self._accept("["):
            address, *further = self.operands_until("]")
            return Memory(*_split_address(address), tuple(further))
        else:
            value = self._expression()
        if self._accept("|"):
            return Group("|", (value, self._term()))
        return int(value) if isinstance(value, Unsigned) else value

    def _expression(self) -> Any:
        value = self._binary(0)
        if not self._accept("?"):
            return value
        if_true = require_integer(self._until(":"))
        if_false = require_integer(self._nested(self._expression))
        # The ISA converts both to a common type, but ptxas keeps the type of the one that it chooses.
        return if_true if require_integer(value) else if_false

    def _binary(self, min_precedence: int) -> Any:
        left = self._term()
        if isinstance(left, Name):
            # The whole expression after the name is its offset, so `a+1<<2` means `a+(1<<2)`.
            if self._tokens[-1] in ("+", "-"):
                return left._replace(offset=as_signed(require_integer(self._nested(self._expression))))
            return left
        while PRECEDENCE.get(symbol := self._tokens[-1], -1) >= min_precedence:
            self._tokens.pop()
            left = constants.apply_binary(symbol, left, self._nested(self._binary, PRECEDENCE[symbol] + 1))
        return left

    def _term(self) -> Any:
        token = self._tokens.pop()
        if token in UNARY_OPERATORS:
            value = self._nested(self._term)
            if token in ("!", "-") and isinstance(value, Name):  # Only `vmad` takes a minus.
                return value._replace(negated=True)
            return constants.apply_unary(token, value)
        if token == "(" and self._tokens[-1] in CASTS:
            cast = CASTS[self._tokens.pop()]
            self._expect(")")
            return cast(require_integer(self._nested(self._term)))
        if token == "(":
            return self._until(")")
        if _NUMBER_START.match(token):
            number = constants.parse_literal(token)
            return self._masked(require_integer(number)) if self._accept("(") else number
        if not _NAME_START.match(token):
            raise ValueError(f"unexpected {token!r}" if token else "an operand is missing at the end")
        if token == "generic" and self._accept("("):
            if not isinstance(target := self._until(")"), Name):
                raise ValueError(f"generic() takes the name of a variable, got {target}")
            return target._replace(generic=True)
        if token == "WARP_SZ":
            return 32
        return Element(token, *_split_address(self._until("]"))) if self._accept("[") else Name(token)

    def _masked(self, mask: int) -> Name | int:
        value = self._until(")")
        if isinstance(value, Name):
            return value._replace(mask=mask)  # The loader applies it, once the name has an address.
        return constants.apply_mask(require_integer(value), mask)

    def _until(self, closer: str) -> Any:
        """Parse one expression and the token that closes it."""
        value = self._nested(self._expression)
        self._expect(closer)
        return value

    def _nested(self, parse: Callable[..., Any], *arguments: int) -> Any:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ValueError(f"they nest more than {MAX_NESTING} deep")
        value = parse(*arguments)
        self._depth -= 1
        return value

    def _accept(self, token: str) -> bool:
        """Consume the next token if it is `token`, and return whether it was."""
        if self._tokens[-1] != token:
            return False
        self._tokens.pop()
        return True

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            found = self._tokens[-1]
            raise ValueError(f"unexpected {found!r}" if found else f"{token!r} is missing")


def _split_address(value: Operand) -> tuple[str | None, int]:
    """Split what stands between square brackets into a name, if it has one, and a signed constant."""
    if isinstance(value, Name):
        return value.name, value.offset
    return None, as_signed(require_integer(value))
