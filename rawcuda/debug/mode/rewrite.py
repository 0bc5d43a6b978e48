"""Rewrites PTX so that each global or generic access first passes its address through ptx/check.cu.

A refused access is not branched round, but sent to a page of zeros or a sink. So any instruction can be
checked without knowing what it does. Every line keeps its number.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from rawcuda.errors import ImageError
from rawcuda.ptx import Description, Function, Parameter, Variable
from rawcuda.ptx.description import body_of, body_start
from rawcuda.ptx.locations import describe_location
from rawcuda.ptx.source import Source
from rawcuda.ptx.syntax import Block, Instruction, Memory, Name
from rawcuda.ptx.variables import lengths_span
from rawcuda.shipped import ptx_path

_Scope = ChainMap[str, Variable | Parameter]

WATCH = b"__rawcuda_watch"
GLOBAL_GAP = 1024

_CHECK, _ADDRESS, _SIZE = "__rawcuda_check", "__rawcuda_address", "__rawcuda_size"
_PROTOTYPE = f" .func (.param .b64 a) {_CHECK}(.param .b64 b, .param .b32 c, .param .b64 d);"
_VERBS = {"ld": "read", "ldu": "read", "st": "write", "atom": "atomic update", "red": "atomic update"}
_OTHER_SPACES = ("shared", "local", "param", "const", "async", "bulk")
_TYPE = re.compile(r"(?:[bsuf]|bf)(8|16|32|64|128)(x2)?")
_WRITES, _IS_GENERIC, _INDEX_SHIFT, _MODULE_SHIFT = 0x100, 0x200, 10, 36


class Site(NamedTuple):
    function: Function
    instruction: Instruction
    verb: str
    nbytes: int


def split_site(code: int) -> tuple[int, int]:
    """The module's number and the site's index, from what a kernel reported."""
    return code >> _MODULE_SHIFT, code % (1 << _MODULE_SHIFT) >> _INDEX_SHIFT


class Rewritten:
    def __init__(
        self, source: Source, description: Description, number: int, most_threads: Mapping[str, int]
    ) -> None:
        """`most_threads` is the largest block that each kernel took before."""
        self.source, self.description, self.number = source, description, number
        self.sites: list[Site] = []
        self.padded: set[str] = set()
        self._edits: list[tuple[int, int, str]] = []

        header = re.search(r"\.address_size\s+64", source.code)
        if header is None:
            raise ImageError("it has no `.address_size 64`")
        if _CHECK in source.code:
            raise ImageError(f"it has the name {_CHECK} already")
        self._edits.append((header.end(), header.end(), _PROTOTYPE))
        for variable in description.globals.by_symbol.values():
            self._pad(variable)
        module_scope: _Scope = ChainMap(dict(description.globals.by_symbol))
        functions = [*description.functions.by_symbol.values(), *description.kernels.by_symbol.values()]
        for function in dict.fromkeys(functions):  # an alias names one twice
            if function.has_body:
                # The checks take registers, and must not make a block too large to launch.
                if function.is_kernel and not {"maxntid", "reqntid", "maxnreg"} & function.directives.keys():
                    start = body_start(function)
                    self._edits.append((start, start, f".maxntid {most_threads[function.name]} "))
                own = {declared.name: declared for declared in (*function.results, *function.parameters)}
                self._walk(function, body_of(function), module_scope.new_child({**own}))

    def image(self) -> bytes:
        return (self.source.edited(self._edits) + "\n" + _checker()).encode("ascii", "replace")

    def place_of(self, site: Site) -> str:
        return describe_location(self.source, self.description.files, site.instruction)

    def _pad(self, variable: Variable) -> None:
        """A longer array has a gap after it. Its initialiser may be the shorter."""
        start, end = lengths_span(variable)
        is_plain_array = len(variable.shape) == 1 and end > start and variable.linkage != "extern"
        if variable.space == "global" and is_plain_array and variable.nbytes:
            length = variable.shape[0] + GLOBAL_GAP * variable.shape[0] // variable.nbytes
            self._edits.append((start, end, f"[{length}]"))
            self.padded.add(variable.name)

    def _walk(self, function: Function, block: Block, scope: _Scope) -> None:
        scope = scope.new_child()
        for statement in block.statements:
            if isinstance(statement, Variable):
                scope[statement.name] = statement
            elif isinstance(statement, Block):
                self._walk(function, statement, scope)
            elif isinstance(statement, Instruction):
                self._check(function, statement, scope)

    def _check(self, function: Function, instruction: Instruction, scope: _Scope) -> None:
        modifiers = instruction.modifiers
        memories = [operand for operand in instruction.operands if isinstance(operand, Memory)]
        if instruction.opcode == "cp" and modifiers[:2] in (("async", "ca"), ("async", "cg")):
            verb, which, nbytes = "read", 1, instruction.operands[2]
            set_size = _copied_size(instruction, scope)
        elif instruction.opcode in _VERBS and not any(word.startswith(_OTHER_SPACES) for word in modifiers):
            verb, which, nbytes = _VERBS[instruction.opcode], 0, _access_bytes(modifiers)
            set_size = f"mov.u32 {_SIZE}, {nbytes};"
        else:
            return
        assert isinstance(nbytes, int)
        if which >= len(memories):
            raise ImageError(f"line {instruction.line} names an array's element, which cannot be checked")
        base, offset, _ = memories[which]
        declared = _declaration(base, scope) if base else None
        is_generic = "global" not in modifiers
        if base and (declared is None or declared.space not in ("reg", "global")):
            return  # a shared, local or constant variable, or a parameter, by name
        load = (
            "cvt.u64.u32"
            if declared and declared.space == "reg" and declared.type.endswith("32")
            else "mov.u64"
        )

        code = self.number << _MODULE_SHIFT | len(self.sites) << _INDEX_SHIFT | nbytes - 1
        code |= _WRITES * (verb != "read") | _IS_GENERIC * is_generic
        self.sites.append(Site(function, instruction, verb, nbytes))
        guard = f"@{'!' * instruction.guard.negated}{instruction.guard.name} " if instruction.guard else ""
        start, end = instruction.span
        bracket = [*re.finditer(r"\[(?:[^][]|\[[^][]*\])*\]", self.source.code[start:end])][which]
        self._edits += [
            (
                start,
                start,
                f"{{ .reg .b64 {_ADDRESS}; .reg .b32 {_SIZE}; {load} {_ADDRESS}, {base or 0}; "
                f"add.s64 {_ADDRESS}, {_ADDRESS}, {offset}; {set_size} "
                f"{guard}call ({_ADDRESS}), {_CHECK}, ({_ADDRESS}, {_SIZE}, {code}); ",
            ),
            (start + bracket.start(), start + bracket.end(), f"[{_ADDRESS}]"),
            (end, end, " }"),
        ]


def _declaration(name: str, scope: _Scope) -> Variable | Parameter | None:
    """`%rd12` may be declared as `%rd<20>`."""
    return next(filter(None, map(scope.get, _stems(name))), None)


def _stems(name: str) -> Iterator[str]:
    yield name
    while name[-1:].isdigit():
        yield (name := name[:-1])


def _access_bytes(modifiers: tuple[str, ...]) -> int:
    found = next(filter(None, map(_TYPE.fullmatch, reversed(modifiers))), None)
    if found is None:
        raise ImageError(f"the size of an access with .{'.'.join(modifiers)} is unknown")
    lanes = next((int(word[1]) for word in modifiers if word in ("v2", "v4", "v8")), 1)
    return int(found[1]) // 8 * (2 if found[2] else 1) * lanes


def _copied_size(instruction: Instruction, scope: _Scope) -> str:
    """`cp.async` may read less than it writes, or nothing, and then its source may be anywhere."""
    size, *rest = instruction.operands[2 : -1 if "L2::cache_hint" in instruction.modifiers else None]
    given = rest[0] if rest else size
    if not isinstance(given, Name):
        return f"mov.u32 {_SIZE}, {given};"
    declared = _declaration(given.name, scope)
    if declared and declared.type == "pred":
        return f"selp.u32 {_SIZE}, {f'{size}, 0' if given.negated else f'0, {size}'}, {given.name};"
    return f"mov.u32 {_SIZE}, {given.name};"


@cache
def _checker() -> str:
    return ptx_path("check").read_text().partition(".address_size 64")[2].replace(".visible .func", ".func")
