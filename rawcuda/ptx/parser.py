"""Reads a module's top level, and steps over function bodies."""

from __future__ import annotations

import re

from rawcuda.errors import ArgumentError
from rawcuda.ptx.description import Description, Function
from rawcuda.ptx.names import SymbolTable
from rawcuda.ptx.source import INTEGER, Source
from rawcuda.ptx.variables import IDENTIFIER, Variable, read_variables

# A prototype needs no semicolon, so whatever can begin a top-level statement ends a function's directives.
_FUNCTION_DIRECTIVE = rf"""(?:
        \.pragma[^;]*+;
      | \.(?!(?:visible|extern|weak|common|entry|func|global|const|shared|local|tex|reg
               |file|loc|section|alias|version|target|address_size)\b)
        \w++(?>(?:[\s,]++|{INTEGER})*)
    )"""
_STATEMENT = rf"""\s*+(?:
        (?P<function>
            (?>(?:\.(?:visible|extern|weak)\s*+)*) \.(?P<kind>entry|func)\b \s*+
            (?:\.attribute\s*+\((?>(?:[^()]++|\([^()]*+\))*)\)\s*+)?
            (?:\((?P<results>[^()]*+)\))? \s*+ (?P<name>{IDENTIFIER}) \s*+ (?:\((?P<parameters>[^()]*+)\))?
            (?P<directives>(?>(?:\s*+{_FUNCTION_DIRECTIVE})*)) \s*+)
      | (?P<version>\.version\s++(?P<major>\d{{1,4}})\.(?P<minor>\d{{1,4}}))
      | \.target\s++(?P<target>\w++(?>(?:\s*+,\s*+\w++)*))
      | \.address_size\s++(?P<address_size>\d{{1,4}})
      | (?P<file>\.file\s++(?P<index>\d{{1,9}})\s++"(?P<path>[^"\n]*+)"
            (?>(?:[ \t]*+(?:,\s*+\d++|"[^"\n]*+"))*))
      | (?P<section>\.section\s++[\w.]++[^{{\n]*+\s*+\{{)
      | \.alias\s++(?P<alias>{IDENTIFIER}\s*+,\s*+{IDENTIFIER})
      | (?P<ignored>\.pragma[^;]*+|(?:\.loc\b|@@DWARF|\#)[^\n]*+|;)
      | (?P<end>\Z)
      | (?P<variable>)
    )"""


def parse(text: str | bytes) -> Description:
    """Describe a PTX module. Function bodies and initialisers are read only when asked for."""
    if not isinstance(text, str | bytes):
        raise ArgumentError(f"parse takes PTX text as str or bytes, not {type(text).__name__}")
    return describe(Source(text, "the text"))


def describe(source: Source) -> Description:
    version: tuple[int, int] | None = None
    target: tuple[str, ...] = ()
    address_size = None
    functions: dict[str, Function] = {}
    variables: dict[str, Variable] = {}
    files: dict[int, str] = {}
    aliases = []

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
                # A definition outranks a prototype, whichever comes first.
                if body_span or found["name"] not in functions:
                    functions[found["name"]] = Function(source, found, body_span)
            case "variable":
                declared, position = read_variables(source, position)
                for variable in declared:
                    if variable.linkage != "extern" or variable.name not in variables:
                        variables[variable.name] = variable
            case "version":
                if version:
                    raise source.error(position, "a second module begins here; keep one to a file")
                version = int(found["major"]), int(found["minor"])
            case "target":
                target += tuple(re.findall(r"\w+", found["target"]))
            case "address_size":
                address_size = int(found["address_size"])
            case "file":
                files[int(found["index"])] = found["path"]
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
