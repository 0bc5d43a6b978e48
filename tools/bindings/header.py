"""Reads cuda.h and cudaTypedefs.h with libclang."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from clang.cindex import Cursor, CursorKind, Diagnostic, Index, TranslationUnit

HEADER_WHEEL = "nvidia-cuda-runtime"

# These replace the C library's headers, so that the output does not depend on the machine's own headers.
_LIBC = {
    "/libc/stdlib.h": "typedef __SIZE_TYPE__ size_t;",
    "/libc/stdint.h": "typedef __UINT32_TYPE__ uint32_t; typedef __UINT64_TYPE__ uint64_t;",
}
_MAIN = "#include <cudaTypedefs.h>\n"


@dataclass
class Header:
    """The declarations in the CUDA headers.

    `origin` names the package that they came from. `renames` has the macros that stand for another name, as
    `cuMemAlloc` stands for `cuMemAlloc_v2`, and `numbers` has the macros that stand for a number.
    """

    origin: str
    typedefs: list[Cursor]
    functions: list[Cursor]
    renames: dict[str, str]
    numbers: dict[str, int]


def include_directory() -> Path:
    return Path(str(metadata.distribution(HEADER_WHEEL).locate_file("nvidia/cu13/include")))


def read_header() -> Header:
    directory = str(include_directory())
    cursors = [c for c in _parse(_MAIN) if c.location.file and c.location.file.name.startswith(directory)]
    typedefs = [c for c in cursors if c.kind == CursorKind.TYPEDEF_DECL]
    functions = [c for c in cursors if c.kind == CursorKind.FUNCTION_DECL]
    declared = {c.spelling for c in typedefs + functions}

    renames, numeric = {}, []
    for macro in (c for c in cursors if c.kind == CursorKind.MACRO_DEFINITION):
        body = [token.spelling for token in macro.get_tokens()][1:]
        if macro.spelling.startswith("CU") and body and body[0] not in declared:
            numeric.append(macro.spelling)
        elif target := declared.intersection(body):
            renames[macro.spelling] = target.pop()
    origin = f"{HEADER_WHEEL} {metadata.version(HEADER_WHEEL)}"
    return Header(origin, typedefs, functions, renames, _evaluate(numeric))


def _evaluate(macros: list[str]) -> dict[str, int]:
    """Return the value of each macro. Clang computes them, casts included, as the members of an enum."""
    members = "".join(f"value_of_{name} = (long long)({name}),\n" for name in macros)
    *_, values = _parse(f"{_MAIN}enum values : long long {{ {members} }};")
    return {name: member.enum_value for name, member in zip(macros, _members(values), strict=True)}


def _members(enum: Cursor) -> list[Cursor]:
    return [child for child in enum.get_children() if child.kind == CursorKind.ENUM_CONSTANT_DECL]


def _parse(source: str) -> list[Cursor]:
    unit = Index.create().parse(
        "main.c",
        ["--target=x86_64-linux-gnu", "-std=gnu11", "-nostdinc", "-I/libc", f"-I{include_directory()}"],
        [("main.c", source), *_LIBC.items()],
        TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD,
    )
    if errors := [str(found) for found in unit.diagnostics if found.severity >= Diagnostic.Error]:
        raise SystemExit("\n".join(errors))
    return list(unit.cursor.get_children())
