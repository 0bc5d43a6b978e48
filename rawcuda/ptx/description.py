"""What a module declares."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from rawcuda.ptx.names import SymbolTable, source_name
from rawcuda.ptx.source import INTEGER, Source, integer
from rawcuda.ptx.variables import Parameter, Variable, read_parameters

if TYPE_CHECKING:
    from rawcuda.ptx.syntax import Block


class Function:
    """A kernel (`.entry`) or a device function (`.func`). Its parts are read when first asked for."""

    def __init__(self, source: Source, head: re.Match[str], body_span: tuple[int, int] | None) -> None:
        self.name: str = head["name"]
        self.is_kernel: bool = head["kind"] == "entry"
        self.has_body = body_span is not None
        self._source = source
        self._head = head
        self._body_span = body_span

    @property
    def source_name(self) -> str:
        """The name as the C++ source has it."""
        return source_name(self.name).short

    @property
    def linkage(self) -> str | None:
        """Such as "visible" or "extern". None if it is private to its module."""
        found = re.match(r"\.(visible|extern|weak)\b", self._head["function"])
        return found[1] if found else None

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return (
            read_parameters(self._source, *self._head.span("parameters")) if self._head["parameters"] else ()
        )

    @cached_property
    def results(self) -> tuple[Parameter, ...]:
        return read_parameters(self._source, *self._head.span("results")) if self._head["results"] else ()

    @cached_property
    def directives(self) -> Mapping[str, tuple[int, ...]]:
        """Those between the parameters and the body, such as `{"maxntid": (256, 1, 1)}`."""
        found = re.findall(r'"[^"]*"|\.(\w+)([^."]*)', self._head["directives"])
        return {name: tuple(map(integer, re.findall(INTEGER, numbers))) for name, numbers in found if name}

    @cached_property
    def _body(self) -> Block | None:
        """The syntax tree; see `rawcuda.ptx.syntax`."""
        from rawcuda.ptx.body import read_body

        return read_body(self._source, *self._body_span) if self._body_span else None

    def __repr__(self) -> str:
        return f"<.{self._head['kind']} {self.name}({', '.join(p.type for p in self.parameters)})>"


class Description(NamedTuple):
    """One PTX module. Its mappings take names as the source code or as PTX has them."""

    version: tuple[int, int]
    target: tuple[str, ...]
    address_size: int | None
    kernels: SymbolTable[Function]
    functions: SymbolTable[Function]
    globals: SymbolTable[Variable]
    files: Mapping[int, str]
