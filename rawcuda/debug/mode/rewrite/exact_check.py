"""Decides on one access, by calling the functions of ptx/check.cu. They also report an illegal one."""

from __future__ import annotations

from rawcuda.debug.mode.rewrite.accesses import Access
from rawcuda.debug.mode.rewrite.addresses import Located
from rawcuda.debug.mode.rewrite.emitter import Emitter
from rawcuda.debug.mode.rewrite.sites import PREFIX, FromParameter, FromSearch
from rawcuda.ptx import Variable

# This is where `start` lies in check.cu's `Zone`. The end for reads and the end for writes follow it.
_ZONE_START = 16


def exact_check(code: Emitter, located: Located) -> str:
    """Emit the check of one access. Return a predicate that is true if the access must be skipped."""
    access, bounds, bits = located.access, located.site.bounds, 64 if located.access.is_wide else 32
    address = _widened(
        code, code.compute(f"b{bits}", f"add.s{bits}", located.pointer, located.offset), access
    )
    if isinstance(bounds, FromParameter):
        word = f"[{bounds.word.parameter.name}+{bounds.word.offset_in_parameter}]"
        function, further = "check", [code.compute("b64", "ld.param.u64", word)]
    elif isinstance(bounds, FromSearch) and access.space == "generic":
        function, further = (
            "check",
            [code.compute("b64", "cvta.shared.u64", _long(code, code.shared_memory_end()))],
        )
    elif isinstance(bounds, FromSearch):
        function, further = "check", ["0"]
    elif isinstance(bounds, Variable):
        start = _widened(code, code.pointer(bounds.name, access), access)
        function, further = "check_range", [start, _long(code, code.size_of(bounds, access))]
    else:
        function, further = "check_range", [_long(code, part) for part in code.shared_memory_bounds()]

    # The result is 0 for a refusal. It is 1 for a legal access, or else the address of the zone that allows
    # it.
    result, arguments = code.register("b64"), f"{address}, {located.nbytes}, {located.site.code}"
    code.add(f"mov.u64 {result}, 1;")
    code.add(
        f"call ({result}), {PREFIX}_{function}, ({arguments}, {', '.join(further)});",
        only_if=located.condition,
    )
    is_refused = code.compute("pred", "setp.eq.u64", result, 0)
    if isinstance(bounds, FromSearch):
        has_zone, end = (
            code.compute("pred", "setp.gt.u64", result, 1),
            _ZONE_START + (16 if access.writes else 8),
        )
        code.add(f"ld.global.u64 {bounds.cache}_low, [{result}+{_ZONE_START}];", only_if=has_zone)
        code.add(f"ld.global.u64 {bounds.cache}_high, [{result}+{end}];", only_if=has_zone)
    if code.facts.records_footprint and access.is_wide:
        is_made = code.all_of([f"!{is_refused}", *filter(None, [located.condition])])
        code.add(f"call {PREFIX}_record, ({arguments});", only_if=is_made)
    return is_refused


def _widened(code: Emitter, address: str, access: Access) -> str:
    """Extend a 32-bit address with its sign, so that one just below zero is still just below its variable."""
    return address if access.is_wide else code.compute("b64", "cvt.s64.s32", address)


def _long(code: Emitter, number: int | str) -> str:
    """Return a number, or a register of 32 bits, as an operand of 64."""
    return str(number) if isinstance(number, int) else code.compute("b64", "cvt.u64.u32", number)
