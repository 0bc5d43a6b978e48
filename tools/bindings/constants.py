"""Writes constants.py and enums.py.

They are two files because building the enum classes is slow, and most programs need only the numbers.
"""

from __future__ import annotations

from collections.abc import Iterator

from tools.bindings.header import Header
from tools.bindings.spelling import is_enum

_ENUMS_PREAMBLE = '''"""The driver API's enums."""

from enum import IntEnum

from rawcuda.raw.generated import constants
'''


def write_constants(header: Header) -> str:
    lines = ['"""The driver API\'s numeric macros and enum members, as plain integers."""', "\n# Macros"]
    lines += [f"{name} = {value}" for name, value in header.numbers.items()]
    for names, members in _enums(header):
        lines += [f"\n# {names[0]}", *(f"{member} = {value}" for member, value in members.items())]
    return "\n".join(lines)


def write_enums(header: Header) -> str:
    lines, exported = [_ENUMS_PREAMBLE], []
    for names, members in _enums(header):
        lines.append(f"class {names[0]}(IntEnum):")
        lines += [f"    {member} = constants.{member}" for member in members]
        lines += [f"{alias} = {names[0]}" for alias in names[1:]]
        exported += names
    return "\n".join([*lines, f"__all__ = {exported!r}"])


def _enums(header: Header) -> Iterator[tuple[list[str], dict[str, int]]]:
    """Yield the typedef names and the members of each enum."""
    typedefs = [cursor for cursor in header.typedefs if is_enum(cursor.type)]
    definitions = [typedef.type.get_canonical().get_declaration() for typedef in typedefs]
    for enum in {definition.hash: definition for definition in definitions}.values():
        names = [
            t.spelling for t, definition in zip(typedefs, definitions, strict=True) if definition == enum
        ]
        yield names, {member.spelling: member.enum_value for member in enum.get_children()}
