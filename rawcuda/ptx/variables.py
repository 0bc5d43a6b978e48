"""Parses the declarations of variables and parameters."""

from __future__ import annotations

import math
import re
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from rawcuda.ptx.names import source_name
from rawcuda.ptx.source import INTEGER, Source, match_end, parse_integer

if TYPE_CHECKING:
    from rawcuda.ptx.syntax import Name, Operand

IDENTIFIER = r"[%$\w][$\w]*+"
# A declaration such as `.global .u32 x<4>` makes a Variable for each of x0 to x3, up to this many.
MAX_NUMBERED_VARIABLES = 1 << 16

_QUALIFIERS = r"(?>(?:\s*+\.[a-z][\w:]*+(?:\s++\d\w*+|\s*+\((?>(?:[^()]++|\([^()]*+\))*)\))?)+)"

_SPACES = {"global", "const", "shared", "local", "param", "reg", "tex"}
_LINKAGES = {"visible", "extern", "weak", "common"}
_TYPE_BYTES: dict[str, int | None] = {
    **{f"{kind}{bits}": bits // 8 for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"b128": 16, "f16": 2, "bf16": 2, "f16x2": 4, "bf16x2": 4, "f32": 4, "f64": 8, "pred": 1},
    **dict.fromkeys(("texref", "samplerref", "surfref")),
}
_DECLARATOR = (
    rf"\s*+(?P<name>{IDENTIFIER})\s*+(?:<\s*+(?P<count>{INTEGER})\s*+>)?"
    r"(?P<lengths>(?>(?:\s*+\[[^][]*+\])*))\s*+"
)
_DECLARATION = re.compile(f"(?P<qualifiers>{_QUALIFIERS}){_DECLARATOR}")
_NEXT_DECLARATOR = re.compile(f",{_DECLARATOR}")
_SCALAR_INITIALIZER = re.compile(r"[^,;{]*+")
_NAME_START = re.compile(r"(?<![\w.])[a-zA-Z_$]")
_SPACE = re.compile(r"\s*+")


class Qualifiers(NamedTuple):
    """The part of a declaration before the name, such as `.visible .global .align 8 .v2 .u32`."""

    space: str
    type: str
    lanes: int
    alignment: int | None
    linkage: str | None
    managed: bool
    target_alignment: int | None


class Parameter(NamedTuple):
    """One parameter or result of a kernel or device function.

    `type` is the PTX type: "u32" for both `int` and `unsigned`, and "b8" for any struct. If `.ptr` marks the
    parameter as a pointer, `target_alignment` is the alignment of what it points to.

    If a parameter is aligned to more than 16 bytes, a GPU may put it and the later ones at other offsets than
    `offset`, because it aligns them within a constant bank. `cuFuncGetParamInfo` gives the GPU's offsets.
    rawcuda's launches depend on neither.
    """

    name: str
    type: str
    shape: tuple[int, ...]
    nbytes: int
    alignment: int
    offset: int
    target_alignment: int | None
    space: str


class Variable:
    """A variable that a module or a function body declares.

    In `shape`, 0 stands for a length that is not given, as in `x[]`. For a vector type, the last length is
    the number of components. `nbytes` is None if the declaration does not determine a size.
    """

    def __init__(
        self,
        source: Source,
        name: str,
        declarator: re.Match[str],
        qualifiers: Qualifiers,
        initializer_span: tuple[int, int] | None,
    ) -> None:
        self.name = name
        self.space = qualifiers.space
        self.type = qualifiers.type
        self.linkage = qualifiers.linkage
        self.managed = qualifiers.managed
        self.shape = _read_shape(source, declarator, qualifiers)
        self.alignment = qualifiers.alignment or (_TYPE_BYTES[self.type] or 1) * qualifiers.lanes
        self._source = source
        self._register_count = _read_count(declarator) if self.space == "reg" else None
        self._lengths_span = declarator.span("lengths")
        self._initializer_span = initializer_span
        if initializer_span and self.shape[:1] == (0,):
            # In `x[] = {1, 2}`, the initialiser gives the length.
            self.shape = (len(getattr(self._read_initializer(), "items", ())), *self.shape[1:])

    @property
    def source_name(self) -> str:
        """The demangled name, as it is written in the C++ source."""
        return source_name(self.name).short

    @property
    def nbytes(self) -> int | None:
        return (_TYPE_BYTES[self.type] or 0) * math.prod(self.shape) or None

    @property
    def _holds_addresses(self) -> bool:
        span = self._initializer_span
        return span is not None and bool(_NAME_START.search(self._source.code, *span))

    @cached_property
    def initializer(self) -> tuple[int | float | Name, ...] | None:
        """The initial values as a flat tuple, or None if the variable has no initialiser.

        The tuple may be shorter than the variable, whose other elements are then zero. A value that is an
        address has a `name` and an `offset`.
        """
        if self._initializer_span is None or _TYPE_BYTES[self.type] is None:
            return None
        return tuple(self._flatten(self._read_initializer(), self.shape))

    def __repr__(self) -> str:
        return f"<.{self.space} .{self.type} {self.name}{''.join(f'[{n}]' for n in self.shape)}>"

    def _read_initializer(self) -> Operand:
        # Loading a module on a GPU rarely needs this parser, so `import rawcuda` does not pay for it.
        from rawcuda.ptx.operands import read_operands

        assert self._initializer_span is not None
        values = read_operands(self._source, *self._initializer_span)
        if len(values) != 1:
            raise self._source.error(self._initializer_span[0], f"{self.name} has no value after its '='")
        return values[0]

    def _flatten(self, value: Operand, shape: tuple[int, ...]) -> list[int | float | Name]:
        from rawcuda.ptx.syntax import Group, Name

        if isinstance(value, int | float | Name):
            return [value]
        if not isinstance(value, Group) or not shape or len(value.items) > math.prod(shape):
            assert self._initializer_span is not None
            raise self._source.error(self._initializer_span[0], f"the initialiser does not fit {self.name}")
        flat: list[int | float | Name] = []
        row_length = math.prod(shape[1:])
        for item in value.items:
            if isinstance(item, Group):
                flat += [0] * (-len(flat) % row_length)
            flat += self._flatten(item, shape[1:])
        return flat


# These are functions, not attributes, because `Variable` is public and they are not.


def register_count(variable: Variable) -> int | None:
    """Return the number of registers that a declaration such as `%r<5>` makes, or None for a single one."""
    return variable._register_count


def lengths_span(variable: Variable) -> tuple[int, int]:
    """Return where the `[3][2]` of an array is in `Source.code`. The span is empty for a scalar."""
    return variable._lengths_span


def holds_addresses(variable: Variable) -> bool:
    """Return whether the initialiser has the address of a variable or function, without parsing it."""
    return variable._holds_addresses


def read_variables(source: Source, position: int) -> tuple[list[Variable], int]:
    """Parse the declaration at `position`. Return its variables, and the position after its semicolon."""
    code = source.code
    declarator = _DECLARATION.match(code, position)
    qualifiers = _read_qualifiers(declarator["qualifiers"]) if declarator else None
    if declarator is None or qualifiers is None:
        raise source.error(position, "expected a declaration, with a state space, a type and a name")
    variables = []
    while declarator:
        position, initializer_span, name = declarator.end(), None, declarator["name"]
        if code.startswith("=", position):
            end = match_end(_SCALAR_INITIALIZER, code, position)
            if code.startswith("{", end):
                end = source.skip_braces(end)
            initializer_span = position + 1, end
            position = match_end(_SPACE, code, end)
        for symbol in _declared_names(source, declarator, qualifiers):
            variables.append(Variable(source, symbol, declarator, qualifiers, initializer_span))
        declarator = _NEXT_DECLARATOR.match(code, position)
    if not code.startswith(";", position):
        raise source.error(position, f"expected ';' after the declaration of {name}")
    return variables, position + 1


def read_parameters(source: Source, start: int, end: int) -> tuple[Parameter, ...]:
    """Parse the comma-separated parameters between two positions, and give each its offset."""
    parameters, offset = [], 0
    position = match_end(_SPACE, source.code, start)
    while position < end:
        declarator = _DECLARATION.match(source.code, position, end)
        qualifiers = _read_qualifiers(declarator["qualifiers"]) if declarator else None
        if declarator is None or qualifiers is None or source.code[declarator.end()] not in ",)":
            raise source.error(match_end(_SPACE, source.code, position), "cannot read this parameter")
        shape = _read_shape(source, declarator, qualifiers)
        # A texture, sampler or surface has no size of its own, and is passed as a 64-bit handle.
        element_bytes = _TYPE_BYTES[qualifiers.type] or 8
        nbytes = element_bytes * math.prod(shape)
        alignment = qualifiers.alignment or element_bytes * qualifiers.lanes
        offset += -offset % alignment
        space, ptx_type, *_, target_alignment = qualifiers
        parameters.append(
            Parameter(declarator["name"], ptx_type, shape, nbytes, alignment, offset, target_alignment, space)
        )
        offset += nbytes
        position = declarator.end() + 1
    return tuple(parameters)


def _declared_names(source: Source, declarator: re.Match[str], qualifiers: Qualifiers) -> list[str]:
    """Expand `x<2>` to x0 and x1. Registers are not expanded, since a function can declare millions."""
    name, count = declarator["name"], _read_count(declarator)
    if count is None or qualifiers.space == "reg":
        return [name]
    if count > MAX_NUMBERED_VARIABLES:
        problem = f"{name}<{count}> declares more than {MAX_NUMBERED_VARIABLES:,} variables; use an array"
        raise source.error(declarator.start("name"), problem)
    return [f"{name}{number}" for number in range(count)]


def _read_count(declarator: re.Match[str]) -> int | None:
    return parse_integer(declarator["count"]) if declarator["count"] else None


@lru_cache(maxsize=512)
def _read_qualifiers(text: str) -> Qualifiers | None:
    """Parse qualifiers. Return None if they lack a state space or a type."""
    # What follows `.ptr` describes the pointer's target, not the parameter.
    own, is_pointer, target = text.partition(".ptr")
    words = re.findall(r"\.(\w+)", own)
    space = next((word for word in words if word in _SPACES), None)
    ptx_type = next((word for word in words if word in _TYPE_BYTES), None)
    if space is None or ptx_type is None:
        return None
    lanes = next((int(word[1]) for word in words if word in ("v2", "v4", "v8")), 1)
    linkage = next((word for word in words if word in _LINKAGES), None)
    target_alignment = (_read_alignment(target) or 1) if is_pointer else None
    alignment, is_managed = _read_alignment(own), "managed" in words
    return Qualifiers(space, ptx_type, lanes, alignment, linkage, is_managed, target_alignment)


def _read_alignment(text: str) -> int | None:
    match = re.search(rf"\.align\s+({INTEGER})", text)
    return (parse_integer(match[1]) or None) if match else None


def _read_shape(source: Source, declarator: re.Match[str], qualifiers: Qualifiers) -> tuple[int, ...]:
    lengths = []
    for text in declarator["lengths"].split("]")[:-1]:
        try:
            lengths.append(parse_integer(text.strip()[1:].strip().replace("WARP_SZ", "32") or "0"))
        except ValueError:
            problem = f"cannot read the length of {declarator['name']}"
            raise source.error(declarator.start("lengths"), problem) from None
    return (*lengths, qualifiers.lanes) if qualifiers.lanes > 1 else tuple(lengths)
