"""Variable and parameter declarations."""

from __future__ import annotations

import math
import re
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from rawcuda.ptx.names import source_name
from rawcuda.ptx.source import INTEGER, Source, integer, match_end

if TYPE_CHECKING:
    from rawcuda.ptx.syntax import Name, Operand

IDENTIFIER = r"[%$\w][$\w]*+"
QUALIFIERS = r"(?>(?:\s*+\.[a-z][\w:]*+(?:\s++\d\w*+|\s*+\((?>(?:[^()]++|\([^()]*+\))*)\))?)+)"

_SPACES = {"global", "const", "shared", "local", "param", "reg", "tex"}
_LINKAGES = {"visible", "extern", "weak", "common"}
_TYPE_BYTES: dict[str, int | None] = {
    **{f"{kind}{bits}": bits // 8 for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"b128": 16, "f16": 2, "bf16": 2, "f16x2": 4, "bf16x2": 4, "f32": 4, "f64": 8, "pred": 1},
    **dict.fromkeys(("texref", "samplerref", "surfref")),
}
_DECLARATOR = rf"\s*+({IDENTIFIER})\s*+(?:<\s*+(\d{{1,9}})\s*+>)?((?>(?:\s*+\[[^][]*+\])*))\s*+"
_DECLARATION = re.compile(f"({QUALIFIERS}){_DECLARATOR}")
_NEXT_DECLARATOR = re.compile(f"(,){_DECLARATOR}")
_SCALAR_INITIALIZER = re.compile(r"[^,;{]*+")
_NAME_START = re.compile(r"(?<![\w.])[a-zA-Z_$]")
_SPACE = re.compile(r"\s*+")


class Qualifiers(NamedTuple):
    space: str
    type: str
    lanes: int
    alignment: int | None
    linkage: str | None
    managed: bool
    target_alignment: int | None


class Parameter(NamedTuple):
    """One parameter of a kernel or function.

    From a parameter aligned to more than 16 bytes on, a GPU's offsets can differ from `offset`, because it
    aligns within a constant bank. `cuFuncGetParamInfo` gives those. Launches here do not depend on either.
    """

    name: str
    type: str  # as PTX has it: "u32" for `int` and `unsigned` alike, "b8" for any struct
    shape: tuple[int, ...]
    nbytes: int
    alignment: int
    offset: int
    target_alignment: int | None  # of what it points to, where `.ptr` says that it is a pointer
    space: str


class Variable:
    """A variable of a module or of a function body.

    `shape` holds 0 for a length that is left open, and a vector's lanes as its last length.
    `nbytes` is None where PTX gives no size.
    """

    def __init__(self, source: Source, declarator: re.Match[str], qualifiers: Qualifiers) -> None:
        self.name: str = declarator[2]
        self.space = qualifiers.space
        self.type = qualifiers.type
        self.linkage = qualifiers.linkage
        self.managed = qualifiers.managed
        self._register_count = int(declarator[3]) if declarator[3] else None  # the 5 in %r<5>
        self.shape = _shape(source, declarator, qualifiers)
        self.alignment = qualifiers.alignment or (_TYPE_BYTES[self.type] or 1) * qualifiers.lanes
        self._source = source
        self._lengths_span = declarator.span(4)
        self._initializer_span: tuple[int, int] | None = None

    @property
    def source_name(self) -> str:
        """The name as the C++ source has it."""
        return source_name(self.name).short

    @property
    def nbytes(self) -> int | None:
        return (_TYPE_BYTES[self.type] or 0) * math.prod(self.shape) or None

    @property
    def _holds_addresses(self) -> bool:
        """Whether the initialiser names a variable or function."""
        span = self._initializer_span
        return span is not None and bool(_NAME_START.search(self._source.code, *span))

    @cached_property
    def initializer(self) -> tuple[int | float | Name, ...] | None:
        """The first elements' values, flat.

        Those that follow are zero. An address has a `name` and an `offset`.
        """
        if self._initializer_span is None or _TYPE_BYTES[self.type] is None:
            return None
        return tuple(self._flatten(self._read_initializer(), self.shape))

    def __repr__(self) -> str:
        return f"<.{self.space} .{self.type} {self.name}{''.join(f'[{n}]' for n in self.shape)}>"

    def _initialize_from(self, start: int, end: int) -> None:
        self._initializer_span = start, end
        if self.shape[:1] == (0,):
            self.shape = (len(getattr(self._read_initializer(), "items", ())), *self.shape[1:])

    def _read_initializer(self) -> Operand:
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


def read_variables(source: Source, position: int) -> tuple[list[Variable], int]:
    """The variables of the declaration at `position`, and where it ends."""
    code = source.code
    declarator = _DECLARATION.match(code, position)
    qualifiers = _qualifiers(declarator[1]) if declarator else None
    if declarator is None or qualifiers is None:
        raise source.error(position, "expected a declaration, with a state space, a type and a name")
    variables = []
    while declarator:
        variables.append(Variable(source, declarator, qualifiers))
        position = declarator.end()
        if code.startswith("=", position):
            end = match_end(_SCALAR_INITIALIZER, code, position)
            if code.startswith("{", end):
                end = source.skip_braces(end)
            variables[-1]._initialize_from(position + 1, end)
            position = match_end(_SPACE, code, end)
        declarator = _NEXT_DECLARATOR.match(code, position)
    if not code.startswith(";", position):
        raise source.error(position, f"expected ';' after the declaration of {variables[-1].name}")
    return variables, position + 1


def read_parameters(source: Source, start: int, end: int) -> tuple[Parameter, ...]:
    """The comma-separated parameters between two positions."""
    parameters, offset = [], 0
    position = match_end(_SPACE, source.code, start)
    while position < end:
        declarator = _DECLARATION.match(source.code, position, end)
        qualifiers = _qualifiers(declarator[1]) if declarator else None
        if declarator is None or qualifiers is None or source.code[declarator.end()] not in ",)":
            raise source.error(match_end(_SPACE, source.code, position), "cannot read this parameter")
        shape = _shape(source, declarator, qualifiers)
        # An opaque type is passed as a 64-bit handle.
        element_bytes = _TYPE_BYTES[qualifiers.type] or 8
        nbytes = element_bytes * math.prod(shape)
        alignment = qualifiers.alignment or element_bytes * qualifiers.lanes
        offset += -offset % alignment
        space, ptx_type, *_, target_alignment = qualifiers
        parameters.append(
            Parameter(declarator[2], ptx_type, shape, nbytes, alignment, offset, target_alignment, space)
        )
        offset += nbytes
        position = declarator.end() + 1
    return tuple(parameters)


@lru_cache(maxsize=512)
def _qualifiers(text: str) -> Qualifiers | None:
    # What follows `.ptr` describes the pointer's target, not the parameter.
    own, is_pointer, target = text.partition(".ptr")
    words = re.findall(r"\.(\w+)", own)
    space = next((word for word in words if word in _SPACES), None)
    ptx_type = next((word for word in words if word in _TYPE_BYTES), None)
    if space is None or ptx_type is None:
        return None
    lanes = next((int(word[1]) for word in words if word in ("v2", "v4", "v8")), 1)
    linkage = next((word for word in words if word in _LINKAGES), None)
    target_alignment = (_alignment(target) or 1) if is_pointer else None
    return Qualifiers(space, ptx_type, lanes, _alignment(own), linkage, "managed" in words, target_alignment)


def _alignment(text: str) -> int | None:
    match = re.search(rf"\.align\s+({INTEGER})", text)
    return (integer(match[1]) or None) if match else None


def _shape(source: Source, declarator: re.Match[str], qualifiers: Qualifiers) -> tuple[int, ...]:
    lengths = []
    for text in declarator[4].split("]")[:-1]:
        try:
            lengths.append(integer(text.strip()[1:].strip().replace("WARP_SZ", "32") or "0"))
        except ValueError:
            raise source.error(declarator.start(4), f"cannot read the length of {declarator[2]}") from None
    return (*lengths, qualifiers.lanes) if qualifiers.lanes > 1 else tuple(lengths)
