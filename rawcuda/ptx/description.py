"""The classes that describe a PTX module and its functions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from rawcuda.ptx.names import SymbolTable, source_name
from rawcuda.ptx.source import INTEGER, Source, parse_integer
from rawcuda.ptx.variables import Parameter, Variable, read_parameters

if TYPE_CHECKING:
    from rawcuda.ptx.syntax import Block


class Function:
    """A kernel (`.entry`) or a device function (`.func`).

    Each part of it is parsed when it is first used, so reading an attribute can raise ImageError.
    """

    def __init__(self, source: Source, head: re.Match[str], body_span: tuple[int, int] | None) -> None:
        self.name: str = head["name"]
        self.is_kernel: bool = head["kind"] == "entry"
        self.has_body = body_span is not None
        self._source = source
        self._head = head
        self._body_span = body_span

    @property
    def source_name(self) -> str:
        """The demangled name, as it is written in the C++ source."""
        return source_name(self.name).short

    @property
    def linkage(self) -> str | None:
        """One of "visible", "extern" and "weak", or None if the function is private to its module."""
        found = re.match(r"\.(visible|extern|weak)\b", self._head["function"])
        return found[1] if found else None

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return self._read_parameter_list("parameters")

    @cached_property
    def results(self) -> tuple[Parameter, ...]:
        return self._read_parameter_list("results")

    @cached_property
    def directives(self) -> Mapping[str, tuple[int, ...]]:
        """The directives between the parameters and the body, such as `{"maxntid": (256, 1, 1)}`."""
        found = re.findall(r'"[^"]*"|\.(\w+)([^."]*)', self._head["directives"])
        return {name: tuple(map(parse_integer, re.findall(INTEGER, text))) for name, text in found if name}

    @cached_property
    def _body(self) -> Block | None:
        # Loading a module on a GPU needs no bodies, so `import rawcuda` does not pay for their parser.
        from rawcuda.ptx.body import read_body

        return read_body(self._source, *self._body_span) if self._body_span else None

    def _read_parameter_list(self, group: str) -> tuple[Parameter, ...]:
        return read_parameters(self._source, *self._head.span(group)) if self._head[group] else ()

    def __repr__(self) -> str:
        return f"<.{self._head['kind']} {self.name}({', '.join(p.type for p in self.parameters)})>"


class Description(NamedTuple):
    """The declarations of one PTX module.

    `kernels`, `functions` and `globals` accept both the names in the source code and the mangled names.
    """

    version: tuple[int, int]
    target: tuple[str, ...]
    address_size: int | None
    kernels: SymbolTable[Function]
    functions: SymbolTable[Function]
    globals: SymbolTable[Variable]
    files: Mapping[int, str]


# These are functions, not attributes, because `Function` is public and the syntax tree is not.


def body_of(function: Function) -> Block:
    """Return the syntax tree of a function that has a body. Raises ImageError for a syntax error."""
    assert function._body is not None
    return function._body


def body_start(function: Function) -> int:
    """Return the position in `Source.code` of the brace that opens a function's body."""
    assert function._body_span is not None
    return function._body_span[0]
