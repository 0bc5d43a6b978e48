"""The test at the start of a segment, which says that all of its accesses are plainly legal.

It may fail for legal accesses too, such as those whose object the thread has yet to search for. The exact
checks then decide.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rawcuda.debug.mode.rewrite.addresses import Located
from rawcuda.debug.mode.rewrite.emitter import Emitter
from rawcuda.debug.mode.rewrite.sites import SLOT_BYTES, SLOTS, FromParameter, FromSearch
from rawcuda.ptx import Variable


def group_of(located: Located) -> object:
    """Return a key that is equal for accesses at constant distances, which one range can cover."""
    return located.pointer, located.condition, located.site.bounds, located.access.space


def fast_check(code: Emitter, accesses: Sequence[Located]) -> str | None:
    """Emit the test, and return its predicate. Return None if the accesses always need their exact checks."""
    groups = defaultdict[object, list[Located]](list)
    for located in accesses:
        if not isinstance(located.access.nbytes, int) or (
            code.facts.records_footprint and located.access.is_wide
        ):
            return None
        groups[group_of(located)].append(located)
    verdicts, low_bits = [], defaultdict[int, list[str]](list)
    for group in groups.values():
        tests, condition = _in_bounds(code, group), group[0].condition
        for alignment, word in _aligned_words(code, group):
            if condition:
                tests.append(_are_aligned(code, [word], alignment))
            else:
                low_bits[alignment].append(word)
        if condition:
            tests = [code.compute("pred", "or.pred", code.all_of(tests), code.all_of([f"!{condition}"]))]
        verdicts += tests
    verdicts += (_are_aligned(code, words, alignment) for alignment, words in low_bits.items())
    return code.all_of(verdicts)


def _in_bounds(code: Emitter, group: list[Located]) -> list[str]:
    """Return predicates that are all true if a group of accesses lies inside its bounds."""
    pointer, bounds = group[0].pointer, group[0].site.bounds
    first = min(member.offset for member in group)
    end = max(
        member.offset + member.access.nbytes for member in group if isinstance(member.access.nbytes, int)
    )
    access = max((member.access for member in group), key=lambda access: access.writes)
    if isinstance(bounds, FromParameter):
        slot, load = bounds.slot * SLOT_BYTES, f"ld.{code.facts.slot_space}.u64"
        low = code.compute("b64", load, f"[{SLOTS}+{slot}]")
        high = code.compute("b64", load, f"[{SLOTS}+{slot + (16 if access.writes else 8)}]")
    elif isinstance(bounds, FromSearch):
        low, high = f"{bounds.cache}_low", f"{bounds.cache}_high"
    else:
        start, size = (
            (code.pointer(bounds.name, access), code.size_of(bounds, access))
            if isinstance(bounds, Variable)
            else code.shared_memory_bounds()
        )
        bits = 64 if access.is_wide else 32
        distance = code.compute(f"b{bits}", f"sub.s{bits}", pointer, start)
        distance = code.compute(f"b{bits}", f"add.s{bits}", distance, first)
        # One comparison is enough, because the distance of an address below the start wraps around.
        return [code.compute("pred", f"setp.lt.u{bits}", distance, _positions(code, size, end - first, bits))]
    # The constants go on the side of the bounds, which are the same for every thread and every iteration.
    return [
        code.compute("pred", "setp.ge.s64", pointer, code.compute("b64", "sub.s64", low, first)),
        code.compute("pred", "setp.le.s64", pointer, code.compute("b64", "sub.s64", high, end)),
    ]


def _positions(code: Emitter, size: int | str, nbytes: int, bits: int) -> int | str:
    """Return at how many places a range of `nbytes` can start inside an object of `size` bytes."""
    if isinstance(size, int):
        return max(size - nbytes + 1, 0)
    count = code.compute("b32", "max.s32", code.compute("b32", "sub.s32", size, nbytes - 1), 0)
    return count if bits == 32 else code.compute("b64", "cvt.u64.u32", count)


def _aligned_words(code: Emitter, group: list[Located]) -> list[tuple[int, str]]:
    """Return each alignment that a group needs, with the low bits of an address that must have it."""
    needed = {(member.access.alignment, member.offset % member.access.alignment) for member in group}
    pointer = group[0].pointer
    word = code.compute("b32", "cvt.u32.u64", pointer) if group[0].access.is_wide else pointer
    return [
        (alignment, code.compute("b32", "add.s32", word, offset) if offset else word)
        for alignment, offset in sorted(needed)
        if alignment > 1
    ]


def _are_aligned(code: Emitter, words: list[str], alignment: int) -> str:
    merged = words[0]
    for word in words[1:]:
        merged = code.compute("b32", "or.b32", merged, word)
    return code.compute("pred", "setp.eq.u32", code.compute("b32", "and.b32", merged, alignment - 1), 0)
