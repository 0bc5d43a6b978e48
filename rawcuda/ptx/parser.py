"""Parses the top level of a PTX module. It skips function bodies, which `body.py` parses on demand."""

from __future__ import annotations

import re
from typing import TypeVar

from rawcuda.errors import ArgumentError
from rawcuda.ptx.description import Description, Function
from rawcuda.ptx.names import SymbolTable
from rawcuda.ptx.source import INTEGER, UP_TO_A_SEMICOLON, Source, parse_integer
from rawcuda.ptx.variables import IDENTIFIER, Variable, read_variables

_Declaration = TypeVar("_Declaration", Function, Variable)
_DECLARED, _WEAK, _DEFINED = range(3)

# A prototype needs no semicolon, so whatever can begin a top-level statement ends a function's directives.
_FUNCTION_DIRECTIVE = rf"""(?:
        \.pragma{UP_TO_A_SEMICOLON};
      | \.(?!(?:visible|extern|weak|common|entry|func|global|const|shared|local|tex|reg
               |file|loc|section|alias|version|target|address_size)\b)
        \w++(?>(?:[\s,]++|{INTEGER})*)
    )"""
# The last alternative matches the empty string, and leaves declarations to `read_variables`.
_STATEMENT = rf"""\s*+(?:
        (?P<function>
            (?>(?:\.(?:visible|extern|weak)\s*+)*) \.(?P<kind>entry|func)\b \s*+
            (?:\.attribute\s*+\((?>(?:[^()]++|\([^()]*+\))*)\)\s*+)?
            (?:\((?P<results>[^()]*+)\))? \s*+ (?P<name>{IDENTIFIER}) \s*+ (?:\((?P<parameters>[^()]*+)\))?
            (?P<directives>(?>(?:\s*+{_FUNCTION_DIRECTIVE})*)) \s*+)
      | (?P<version>\.version\s++(?P<major>\d{{1,4}})\.(?P<minor>\d{{1,4}}))
      | \.target\s++(?P<target>\w++(?>(?:\s*+,\s*+\w++)*))
      | \.address_size\s++(?P<address_size>\d{{1,4}})
      | (?P<file>\.file\s++(?P<index>{INTEGER})\s++"(?P<path>[^"\n]*+)"
            (?>(?:[ \t]*+(?:,\s*+\d++|"[^"\n]*+"))*))
      | (?P<section>\.section\s++[\w.]++[^{{\n]*+\s*+\{{)
      | \.alias\s++(?P<alias>{IDENTIFIER}\s*+,\s*+{IDENTIFIER})
      | (?P<ignored>\.pragma{UP_TO_A_SEMICOLON}|(?:\.loc\b|@@DWARF|\#)[^\n]*+|;)
      | (?P<end>\Z)
      | (?P<variable>)
    )"""


def parse(text: str | bytes) -> Description:
    """Parse PTX text, and return a description of its kernels, device functions and globals.

    Raises ImageError if the text is not PTX. Parameters and initialisers are parsed only when they are used.
    """
    if not isinstance(text, str | bytes):
        raise ArgumentError(f"parse takes PTX text as str or bytes, not {type(text).__name__}")
    return describe(Source(text, "the text"))


def describe(source: Source) -> Description:
    """Parse the top level of a module. Raises ImageError for a syntax error or a duplicate definition."""
    version: tuple[int, int] | None = None
    target: tuple[str, ...] = ()
    address_size = None
    functions: dict[str, Function] = {}
    variables: dict[str, Variable] = {}
    files: dict[int, str] = {}
    aliases = []

    # The pattern is compiled here, and cached by `re`, to keep `import rawcuda` quick.
    position, statement = 0, re.compile(_STATEMENT, re.VERBOSE)
    while (found := statement.match(source.code, position)) and found.lastgroup != "end":
        position = found.end()
        match found.lastgroup:
            case "function":
                body_span = None
                if source.code.startswith("{", position):
                    body_span = position, source.skip_braces(position)
                    position = body_span[1]
                elif not source.code.startswith((";", "."), position):
                    raise source.error(
                        position, f"expected the body of {found['name']}; was the file cut short?"
                    )
                _declare(source, found.start("name"), functions, Function(source, found, body_span))
            case "variable":
                declared, position = read_variables(source, position)
                for variable in declared:
                    _declare(source, found.end(), variables, variable)
            case "version":
                if version:
                    raise source.error(position, "a second module begins here; keep one to a file")
                version = int(found["major"]), int(found["minor"])
            case "target":
                target += tuple(re.findall(r"\w+", found["target"]))
            case "address_size":
                address_size = int(found["address_size"])
            case "file":
                files[parse_integer(found["index"])] = _read_path(found["path"])
            case "section":
                position = source.skip_braces(position - 1)
            case "alias":
                aliases.append(re.findall(IDENTIFIER, found["alias"]))

    if version is None or not target:
        raise source.error(source.code.find(".version"), "expected .version and then .target")
    functions.update({alias: functions[name] for alias, name in aliases if name in functions})
    return Description(
        version,
        target,
        address_size,
        SymbolTable("kernel", source.name, {name: f for name, f in functions.items() if f.is_kernel}),
        SymbolTable("function", source.name, {name: f for name, f in functions.items() if not f.is_kernel}),
        SymbolTable("global", source.name, variables),
        files,
    )


def _read_path(text: str) -> str:
    """Return the path of a `.file`. NVRTC writes each byte of a non-ASCII letter as an octal escape."""

    def unescape(found: re.Match[str]) -> str:
        data = bytes(int(digits, 8) for digits in re.findall(r"\d+", found[0]))
        try:
            return data.decode() or found[0]
        except UnicodeDecodeError:  # These are no escapes, but folders in a path such as C:\2024.
            return found[0]

    return re.sub(r"\\\\|(?:\\[23][0-7]{2})+", unescape, text)


def _declare(source: Source, position: int, table: dict[str, _Declaration], new: _Declaration) -> None:
    """Add a declaration to a table, unless the table has a stronger one of that name already."""
    old = table.setdefault(new.name, new)
    if old is not new and _strength(old) == _strength(new) == _DEFINED:
        raise source.error(position, f"Duplicate definition of '{new.name}'")
    if _strength(new) > _strength(old):
        table[new.name] = new


def _strength(declaration: Function | Variable) -> int:
    is_definition = (
        declaration.has_body if isinstance(declaration, Function) else declaration.linkage != "extern"
    )
    if not is_definition:
        return _DECLARED
    return _WEAK if declaration.linkage in ("weak", "common") else _DEFINED
