"""Rewrites PTX so that every global or generic memory access is checked by the function in ptx/check.cu.

That function takes the address of an access, and returns the address to use. For an illegal read it returns
the address of some zeros, and for an illegal write that of some scratch memory. The instruction itself still
runs, so this module need not understand what it does. Every line of the PTX keeps its number.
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

# The checking function finds its tables through this global.
WATCH = b"__rawcuda_watch"
# This many bytes are added to each global array, so that an overrun does not land in the next global.
GLOBAL_GAP = 1024

_CHECK, _ADDRESS, _SIZE = "__rawcuda_check", "__rawcuda_address", "__rawcuda_size"
_PROTOTYPE = f" .func (.param .b64 a) {_CHECK}(.param .b64 b, .param .b32 c, .param .b64 d);"
_VERBS = {"ld": "read", "ldu": "read", "st": "write", "atom": "atomic update", "red": "atomic update"}
# An instruction with one of these modifiers is not a plain access to global memory.
_UNCHECKED_MODIFIERS = ("shared", "local", "param", "const", "async", "bulk")
_TYPE = re.compile(r"(?:[bsuf]|bf)(8|16|32|64|128)(x2)?")
# Each check passes a 64-bit code. From its low end, that has the access's size less one, two flags, the index
# of the site, and the number of the module.
_WRITES, _IS_GENERIC, _INDEX_SHIFT, _MODULE_SHIFT = 0x100, 0x200, 10, 36


class Site(NamedTuple):
    """A memory instruction that has been given a check."""

    function: Function
    instruction: Instruction
    verb: str
    nbytes: int


def split_site(code: int) -> tuple[int, int]:
    """Return the module's number and the site's index, from the code that a failed check recorded."""
    return code >> _MODULE_SHIFT, code % (1 << _MODULE_SHIFT) >> _INDEX_SHIFT


class Rewritten:
    """A PTX module with checks added. `sites` lists the checks, and `padded` the lengthened globals.

    `number` identifies the module in what the checks record. `max_threads` has the largest block that each
    kernel could be launched with before. The constructor raises ImageError if the module cannot be checked.
    """

    def __init__(
        self, source: Source, description: Description, number: int, max_threads: Mapping[str, int]
    ) -> None:
        self.source, self.description, self.number = source, description, number
        self.sites: list[Site] = []
        self.padded: set[str] = set()
        self._edits: list[tuple[int, int, str]] = []

        header = re.search(r"\.address_size\s+64", source.code)
        if header is None:
            raise ImageError("it has no `.address_size 64`, and only 64-bit addresses can be checked")
        if _CHECK in source.code:
            raise ImageError(f"it has the name {_CHECK} already, which debug mode needs for its own function")
        self._edits.append((header.end(), header.end(), _PROTOTYPE))
        for variable in description.globals.by_symbol.values():
            self._pad(variable)
        module_scope: _Scope = ChainMap(dict(description.globals.by_symbol))
        functions = [*description.functions.by_symbol.values(), *description.kernels.by_symbol.values()]
        for function in dict.fromkeys(functions):  # A function with an alias is in the list twice.
            if function.has_body:
                # The checks need registers. This directive stops the compiler from using so many that a
                # block which could be launched before no longer fits.
                if function.is_kernel and not {"maxntid", "reqntid", "maxnreg"} & function.directives.keys():
                    start = body_start(function)
                    self._edits.append((start, start, f".maxntid {max_threads[function.name]} "))
                parameters = {
                    declared.name: declared for declared in (*function.results, *function.parameters)
                }
                self._add_checks(function, body_of(function), module_scope.new_child({**parameters}))

    def image(self) -> bytes:
        """Return the PTX to load: the edited module, followed by the checking function."""
        return (self.source.edited(self._edits) + "\n" + _checker_ptx()).encode("ascii", "replace")

    def describe_location(self, site: Site) -> str:
        return describe_location(self.source, self.description.files, site.instruction)

    def _pad(self, variable: Variable) -> None:
        """Lengthen a global array by GLOBAL_GAP bytes. PTX allows its initialiser to stay shorter."""
        start, end = lengths_span(variable)
        is_plain_array = len(variable.shape) == 1 and end > start and variable.linkage != "extern"
        if variable.space == "global" and is_plain_array and variable.nbytes:
            length = variable.shape[0] + GLOBAL_GAP * variable.shape[0] // variable.nbytes
            self._edits.append((start, end, f"[{length}]"))
            self.padded.add(variable.name)

    def _add_checks(self, function: Function, block: Block, scope: _Scope) -> None:
        scope = scope.new_child()
        for statement in block.statements:
            if isinstance(statement, Variable):
                scope[statement.name] = statement
            elif isinstance(statement, Block):
                self._add_checks(function, statement, scope)
            elif isinstance(statement, Instruction):
                self._add_check(function, statement, scope)

    def _add_check(self, function: Function, instruction: Instruction, scope: _Scope) -> None:
        """Add the edits that check an instruction, if it may access global memory."""
        modifiers = instruction.modifiers
        addresses = [operand for operand in instruction.operands if isinstance(operand, Memory)]
        if instruction.opcode == "cp" and modifiers[:2] in (("async", "ca"), ("async", "cg")):
            verb, operand_index, nbytes = "read", 1, instruction.operands[2]
            set_size = _set_copy_size(instruction, scope)
        elif instruction.opcode in _VERBS and not any(
            word.startswith(_UNCHECKED_MODIFIERS) for word in modifiers
        ):
            verb, operand_index, nbytes = _VERBS[instruction.opcode], 0, _access_bytes(modifiers)
            set_size = f"mov.u32 {_SIZE}, {nbytes};"
        else:
            return
        assert isinstance(nbytes, int)
        if operand_index >= len(addresses):
            raise ImageError(f"line {instruction.line} names an array's element, which cannot be checked")
        base, offset, _ = addresses[operand_index]
        declared = _find_declaration(base, scope) if base else None
        is_generic = "global" not in modifiers
        if base and (declared is None or declared.space not in ("reg", "global")):
            return  # The operand names a parameter, or a variable that is not in global memory.
        is_narrow_register = declared and declared.space == "reg" and declared.type.endswith("32")
        load = "cvt.u64.u32" if is_narrow_register else "mov.u64"

        code = self.number << _MODULE_SHIFT | len(self.sites) << _INDEX_SHIFT | nbytes - 1
        code |= _WRITES * (verb != "read") | _IS_GENERIC * is_generic
        self.sites.append(Site(function, instruction, verb, nbytes))
        guard = f"@{'!' * instruction.guard.negated}{instruction.guard.name} " if instruction.guard else ""
        start, end = instruction.span
        bracket = [*re.finditer(r"\[(?:[^][]|\[[^][]*\])*\]", self.source.code[start:end])][operand_index]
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


def _find_declaration(name: str, scope: _Scope) -> Variable | Parameter | None:
    """Return the declaration of a name. A register such as `%rd12` may be declared by `%rd<20>`."""
    return next(filter(None, map(scope.get, _prefixes(name))), None)


def _prefixes(name: str) -> Iterator[str]:
    """Yield `%rd12`, `%rd1` and `%rd` for `%rd12`."""
    yield name
    while name[-1:].isdigit():
        yield (name := name[:-1])


def _access_bytes(modifiers: tuple[str, ...]) -> int:
    found = next(filter(None, map(_TYPE.fullmatch, reversed(modifiers))), None)
    if found is None:
        raise ImageError(f"the size of an access with .{'.'.join(modifiers)} is unknown")
    lanes = next((int(word[1]) for word in modifiers if word in ("v2", "v4", "v8")), 1)
    return int(found[1]) // 8 * (2 if found[2] else 1) * lanes


def _set_copy_size(instruction: Instruction, scope: _Scope) -> str:
    """Return PTX that sets the size register to the number of bytes that a `cp.async` reads.

    It may read fewer bytes than it writes. If it reads none, any source address is legal.
    """
    size, *rest = instruction.operands[2 : -1 if "L2::cache_hint" in instruction.modifiers else None]
    given = rest[0] if rest else size
    if not isinstance(given, Name):
        return f"mov.u32 {_SIZE}, {given};"
    declared = _find_declaration(given.name, scope)
    if declared and declared.type == "pred":
        return f"selp.u32 {_SIZE}, {f'{size}, 0' if given.negated else f'0, {size}'}, {given.name};"
    return f"mov.u32 {_SIZE}, {given.name};"


@cache
def _checker_ptx() -> str:
    """Return the PTX of ptx/check.cu without its header, and with its function private to the module."""
    return ptx_path("check").read_text().partition(".address_size 64")[2].replace(".visible .func", ".func")
