"""Writes functions.py: each function, with the version that cuGetProcAddress must be asked for."""

from __future__ import annotations

import keyword
import re
from collections import defaultdict

from clang.cindex import Cursor, CursorKind, Type, TypeKind

from tools.bindings import spelling
from tools.bindings.header import Header

MIN_CUDA_VERSION = 12000

_PREAMBLE = f'''"""The driver API's functions."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

{spelling.CTYPES_IMPORT}
from typing import TYPE_CHECKING, Generic, TypeVar

from rawcuda.raw.declare import Table, declare
from rawcuda.raw.generated import structs

if TYPE_CHECKING:
    from rawcuda.raw.declare import Address, Ref

Result = TypeVar("Result")

class Functions(Table, Generic[Result]):
'''


def write_functions(header: Header) -> str:
    """Return the source of functions.py.

    Where a function's signature is newer than the oldest supported driver, its older versions are declared
    too, under names such as `cuCtxCreate_v3020`.
    """
    versions = _versions(header)
    declared = {function.spelling for function in header.functions}
    methods = []
    for function in header.functions:
        symbol = re.sub(r"_v\d$", "", function.spelling)
        newest_first = sorted(versions[symbol], reverse=True)
        # Where the header declares both `f` and `f_v2`, plain `f` has the second newest signature.
        superseded = function.spelling == symbol and f"{symbol}_v2" in declared
        version = newest_first[superseded]
        if function.type.get_canonical() != spelling.pointee(versions[symbol][version].type):
            raise SystemExit(f"{function.spelling} does not match PFN_{symbol}_v{version}")

        names = [name for name, target in header.renames.items() if target == function.spelling]
        if symbol not in names:
            names.insert(0, function.spelling)
        methods += [_method(name, symbol, version, function) for name in names]
        if version > MIN_CUDA_VERSION and symbol in names:
            methods += [
                _method(f"{symbol}_v{older}", symbol, older, versions[symbol][older])
                for older in newest_first
                if older < version
            ]
    return _PREAMBLE + "\n".join(methods)


def _versions(header: Header) -> dict[str, dict[int, Cursor]]:
    """Return each symbol's `PFN_` typedefs by version, leaving out those for per-thread default streams."""
    versions: dict[str, dict[int, Cursor]] = defaultdict(dict)
    for typedef in header.typedefs:
        if match := re.fullmatch(r"PFN_(\w+)_v(\d+)", typedef.spelling):
            versions[match[1]][int(match[2])] = typedef
    return versions


def _method(name: str, symbol: str, version: int, declaration: Cursor) -> str:
    parameters = [child for child in declaration.get_children() if child.kind == CursorKind.PARM_DECL]
    argtypes = "".join(f", {_argtype(parameter.type)}" for parameter in parameters)
    typed = "".join(f", {_python_name(p.spelling)}: {_annotation(p.type)}" for p in parameters)
    return f"    @declare({symbol!r}, {version}{argtypes})\n    def {name}(self{typed}, /) -> Result: ...\n"


def _python_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def _argtype(ctype: Type) -> str:
    # A CFUNCTYPE in argtypes would refuse None, which the driver accepts for some callbacks.
    return "c_void_p" if spelling.is_callback(ctype) else spelling.as_ctype(ctype, "structs.")


def _annotation(ctype: Type) -> str:
    argtype = _argtype(ctype)
    if argtype in ("c_void_p", "c_char_p") or argtype.startswith("POINTER(POINTER("):
        return "Address"
    if ctype.kind == TypeKind.POINTER:
        return f"Ref[{_argtype(ctype.get_pointee())}]"
    annotation = spelling.as_annotation(ctype, "structs.")
    return f"{argtype} | {annotation}" if annotation in ("int", "float") else annotation
