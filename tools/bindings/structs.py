"""Writes structs.py: handles, scalar typedefs, callbacks, structs and unions."""

from __future__ import annotations

from clang.cindex import Cursor, CursorKind, TypeKind

from tools.bindings import spelling
from tools.bindings.header import Header

_PREAMBLE = f'''"""The driver API's handles, structs, unions and callback types."""

from __future__ import annotations

{spelling.CTYPES_IMPORT}
from typing import Any

from rawcuda.raw.declare import Handle, OverAligned
'''
_MAX_NATURAL_ALIGNMENT = 8


def write_structs(header: Header) -> str:
    writer = _Writer()
    for typedef in header.typedefs:
        if not typedef.spelling.startswith("PFN_") and not spelling.is_enum(typedef.type):
            writer.add_typedef(typedef)
    return "\n".join([_PREAMBLE, *writer.lines, f"__all__ = {writer.exported!r}"])


class _Writer:
    """Collects the lines of structs.py and the names that it exports, one typedef at a time."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.exported: list[str] = []
        self._class_names: dict[int, str] = {}

    def add_typedef(self, typedef: Cursor) -> None:
        name, underlying = typedef.spelling, typedef.underlying_typedef_type
        self.exported.append(name)
        if underlying.get_canonical().kind == TypeKind.RECORD:
            class_name = self._add_record(spelling.record_of(underlying), name)
            if class_name != name:
                self.lines.append(f"{name} = {class_name}")
        elif underlying.kind == TypeKind.POINTER and spelling.is_handle(typedef.type):
            self.lines.append(f"class {name}(Handle): ...")
        elif spelling.is_callback(underlying):
            function = underlying.get_pointee()
            types = map(spelling.as_ctype, [function.get_result(), *function.argument_types()])
            self.lines.append(f"{name} = CFUNCTYPE({', '.join(types)})")
        else:
            self.lines.append(f"{name} = {spelling.as_ctype(underlying)}")

    def _add_record(self, record: Cursor, name: str) -> str:
        """Write a struct or union, unless that was done before, and return its class's name."""
        if record.hash in self._class_names:
            return self._class_names[record.hash]
        self._class_names[record.hash] = name

        annotations, fields, anonymous = [], [], []
        for index, field in enumerate(record.type.get_fields()):
            field_name = field.spelling
            if not field_name.isidentifier():
                anonymous.append(field_name := f"_member{index}")
            if field.type.get_canonical().kind == TypeKind.RECORD and " " in spelling.plain_name(field.type):
                # This struct or union is defined in place, so it has no typedef name and needs one.
                ctype = hint = self._add_record(
                    spelling.record_of(field.type), f"{name}_{field_name.lstrip('_')}"
                )
            else:
                ctype, hint = spelling.as_ctype(field.type), spelling.as_annotation(field.type)
            annotations.append(f"{field_name}: {hint}")
            fields.append(f"({field_name!r}, {ctype}),")

        base = "Union" if record.kind == CursorKind.UNION_DECL else "Structure"
        # With no instance dictionary, a misspelled field is an error instead of a new attribute.
        body = [*annotations, "__slots__ = ()"]
        if (alignment := record.type.get_align()) > _MAX_NATURAL_ALIGNMENT:
            base = "OverAligned"
            body.append(f"_alignment_ = {alignment}")
        if anonymous:
            body.append(f"_anonymous_ = {anonymous!r}")
        body.append(f"_fields_ = [{' '.join(fields)}]")
        self.lines += [f"class {name}({base}):", *(f"    {line}" for line in body)]
        return name
