"""The accesses that have been given checks, and the names and codes that all the generated PTX shares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from rawcuda.debug.mode.rewrite.accesses import Access
from rawcuda.debug.mode.rewrite.origins import ParameterWord
from rawcuda.ptx import Function, Variable
from rawcuda.ptx.syntax import Instruction

# Every name that is added to a module begins with this.
PREFIX = "__rawcuda"
# This array starts where the dynamic shared memory does, which is after all the shared variables.
DYNAMIC_SHARED = f"{PREFIX}_shared"
# This array has a slot for each pointer parameter: the lowest legal address, the end for reads and the end
# for writes. The host fills it before a launch.
SLOTS, SLOT_BYTES = f"{PREFIX}_slots", 24

# Each call of a checking function passes a 64-bit code. From its low end, that has the alignment less one,
# the `AccessKind`, two flags, the low bits of a parameter word's number, the site's index and the module's
# number.
_KIND_SHIFT, _IS_GENERIC, _HAS_PARAMETER = 8, 1 << 10, 1 << 11
_WORD_SHIFT, _WORD_BITS, _INDEX_SHIFT, _MODULE_SHIFT = 12, 7, 19, 42


class FromParameter(NamedTuple):
    """Bounds that the host finds at each launch, from the value of a parameter."""

    word: ParameterWord
    slot: int


class FromSearch(NamedTuple):
    """Bounds that the device searches for. The thread keeps the last result in the registers of `cache`."""

    cache: str


@dataclass(frozen=True)
class WholeSharedMemory:
    """The bounds of a pointer to shared memory whose variable is unknown."""


# A variable stands for its own bounds.
Bounds = FromParameter | FromSearch | WholeSharedMemory | Variable


class Site(NamedTuple):
    """One checked access, or a call of `free`. `code` identifies it in what the device reports."""

    function: Function
    instruction: Instruction
    access: Access | None
    bounds: Bounds | None
    code: int


def site_code(module_number: int, index: int, access: Access | None, bounds: Bounds | None) -> int:
    code = module_number << _MODULE_SHIFT | index << _INDEX_SHIFT
    if access:
        code |= access.alignment - 1 | access.kind << _KIND_SHIFT | _IS_GENERIC * (access.space == "generic")
    if isinstance(bounds, FromParameter):
        code |= _HAS_PARAMETER | origin_key(0, bounds.word.offset) << _WORD_SHIFT
    return code


def split_site_code(code: int) -> tuple[int, int]:
    """Return the module's number and the site's index."""
    return code >> _MODULE_SHIFT, code % (1 << _MODULE_SHIFT) >> _INDEX_SHIFT


def origin_key(pointer: int, offset: int) -> int:
    """Return the key under which the device looks up the object of the parameter word at `offset`."""
    return pointer << _WORD_BITS | offset // 8 % (1 << _WORD_BITS)
