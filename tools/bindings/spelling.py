"""Classifies C types, and spells them as ctypes expressions and as Python annotations."""

from __future__ import annotations

from clang.cindex import Cursor, Type, TypeKind

_BUILT_IN = {
    # c_char would be wrong here, because ctypes reads an array of it only as far as its first zero.
    "char": "c_ubyte",
    "unsigned char": "c_ubyte",
    "unsigned short": "c_ushort",
    "int": "c_int",
    "unsigned int": "c_uint",
    "long long": "c_longlong",
    "unsigned long long": "c_ulonglong",
    "float": "c_float",
    "double": "c_double",
    "size_t": "c_size_t",
    "uint32_t": "c_uint32",
    "uint64_t": "c_uint64",
    "void": "None",
}
CTYPES_IMPORT = "from ctypes import " + ", ".join(
    sorted(
        {*_BUILT_IN.values(), "CFUNCTYPE", "POINTER", "Structure", "Union", "c_char_p", "c_void_p"} - {"None"}
    )
)


def plain_name(ctype: Type) -> str:
    return str(ctype.spelling.removeprefix("const "))


def is_enum(ctype: Type) -> bool:
    return bool(ctype.get_canonical().kind == TypeKind.ENUM)


def pointee(ctype: Type) -> Type | None:
    canonical = ctype.get_canonical()
    return canonical.get_pointee() if canonical.kind == TypeKind.POINTER else None


def is_callback(ctype: Type) -> bool:
    return (target := pointee(ctype)) is not None and target.kind == TypeKind.FUNCTIONPROTO


def is_handle(ctype: Type) -> bool:
    """Return whether a type is a typedef for a pointer to a struct that the header never defines."""
    target = pointee(ctype)
    opaque = target is not None and target.kind == TypeKind.RECORD and target.get_size() < 0
    return opaque and ctype.kind != TypeKind.POINTER


def record_of(ctype: Type) -> Cursor | None:
    """Return the struct or union that a type is, points to or is an array of, or None."""
    ctype = ctype.get_canonical()
    while ctype.kind in (TypeKind.POINTER, TypeKind.CONSTANTARRAY):
        ctype = pointee(ctype) or ctype.element_type
    return ctype.get_declaration().get_definition() if ctype.kind == TypeKind.RECORD else None


def as_ctype(ctype: Type, prefix: str = "") -> str:
    """Return the ctypes expression for a C type, with `prefix` before the header's own type names."""
    if ctype.kind == TypeKind.POINTER:
        target = ctype.get_pointee()
        untyped = {"void": "c_void_p", "char": "c_char_p"}
        return untyped.get(plain_name(target)) or f"POINTER({as_ctype(target, prefix)})"
    if ctype.kind == TypeKind.CONSTANTARRAY:
        return f"{as_ctype(ctype.element_type, prefix)} * {ctype.element_count}"
    if is_enum(ctype):
        return "c_int"
    return _BUILT_IN.get(plain_name(ctype)) or prefix + plain_name(ctype)


def as_annotation(ctype: Type, prefix: str = "") -> str:
    """Return the annotation for a Python value of a C type. Arrays and pointers are `Any`."""
    kind = ctype.get_canonical().kind
    if is_handle(ctype):
        return f"{as_ctype(ctype, prefix)} | int | None"
    if kind in (TypeKind.POINTER, TypeKind.CONSTANTARRAY):
        return "Any"
    if kind == TypeKind.RECORD:
        return as_ctype(ctype, prefix)
    return "float" if kind in (TypeKind.FLOAT, TypeKind.DOUBLE) else "int"
