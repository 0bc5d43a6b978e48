"""Rewrites a segment, so that it checks its accesses first and then skips the illegal ones."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TypeAlias

from rawcuda.debug.mode.rewrite.accesses import Access
from rawcuda.debug.mode.rewrite.addresses import Located, locate_accesses
from rawcuda.debug.mode.rewrite.emitter import Emitter, ModuleFacts
from rawcuda.debug.mode.rewrite.exact_check import exact_check
from rawcuda.debug.mode.rewrite.fast_check import fast_check, group_of
from rawcuda.debug.mode.rewrite.scopes import destinations, names_in, show
from rawcuda.debug.mode.rewrite.segments import Segment, Step
from rawcuda.debug.mode.rewrite.sites import PREFIX
from rawcuda.ptx.syntax import Instruction, Memory
from rawcuda.raw.kernel_checks import AccessKind

# An edit replaces the text between two positions of the source.
Edit: TypeAlias = tuple[int, int, str]

_GUARD = re.compile(r"@\s*!?\s*[%$\w]+\s*")
_MAX_CLUSTER_BLOCKS = 16


def segment_edits(source_code: str, segment: Segment, facts: ModuleFacts) -> Iterator[Edit]:
    """Yield the edits for one segment.

    Its accesses are numbered, and the exact checks set the bit of each illegal one in a register. The usual
    path therefore has no branch between the accesses, and the compiler can still issue them together.
    """
    start, code = segment.steps[0].instruction.span[0], Emitter(segment.scope, facts)
    accesses = locate_accesses(code, segment)
    numbers, name = _number_accesses(accesses), f"{PREFIX}_at{start}"
    if is_legal := fast_check(code, accesses):
        code.add(f"bra {name}_checked;", only_if=is_legal)
    for located in accesses:
        number = numbers[located.site.instruction.span]
        mask = f"{name}_mask{number // 32}"
        code.add(f"or.b32 {mask}, {mask}, {1 << number % 32};", only_if=exact_check(code, located))

    count = max(numbers.values()) + 1
    masks = [f"{name}_mask{index}" for index in range(-(-count // 32))]
    head = [f".reg .pred {name}_runs<{count}>;", *(f".reg .b32 {m}; mov.b32 {m}, 0;" for m in masks)]
    yield start, start, f"{' '.join(head)} {code} {name}_checked: "

    decided = set[int]()
    for step in (step for step in segment.steps if step.sites):
        number, code = numbers[span := step.instruction.span], Emitter(segment.scope, facts)
        if number not in decided:
            decided.add(number)
            bit = code.compute("b32", "and.b32", masks[number // 32], 1 << number % 32)
            code.add(f"setp.eq.u32 {name}_runs{number}, {bit}, 0;")
        _run_if(code, step, " ".join(source_code[slice(*span)].split()), f"{name}_runs{number}")
        yield *span, str(code)


def _number_accesses(accesses: list[Located]) -> dict[tuple[int, int], int]:
    """Give each instruction, by its span, the number of the bit that says whether it is skipped.

    The compiler merges neighbouring reads of shared memory into wide ones only if they have one predicate. So
    a group of reads that are not from global memory shares a number.
    """
    numbers, by_span = dict[object, int](), dict[tuple[int, int], int]()
    for located in accesses:
        access, span = located.access, located.site.instruction.span
        is_merged = located.site.instruction.opcode == "ld" and not access.is_wide
        by_span[span] = numbers.setdefault(group_of(located) if is_merged else span, len(numbers))
    return by_span


def _run_if(code: Emitter, step: Step, text: str, is_legal: str) -> None:
    """Emit an instruction so that it runs only if it is legal. A load that is skipped gives zero."""
    instruction = step.instruction
    guard = show(instruction.guard) if instruction.guard else None
    if any(site.access and site.access.rows for site in step.sites):  # The whole warp must agree.
        code.add(f"vote.sync.all.pred {is_legal}, {is_legal}, -1;", only_if=guard)
    addresses = (operand.base for operand in instruction.operands if isinstance(operand, Memory))
    inputs, runs = (
        {*names_in(instruction.operands[1:]), *addresses},
        code.all_of([*filter(None, [guard]), is_legal]),
    )
    # A zero that comes first costs least, and tells the compiler that the register's old value is not needed.
    # An instruction with a guard has been given such a value already, for when its guard is false.
    for name in () if guard else destinations(instruction):
        _set_to_zero(code, name, f"!{is_legal}" if name in inputs else None)
    code.add(_GUARD.sub("", text, 1) if guard else text, only_if=runs)
    if "mbarrier::complete_tx::bytes" in instruction.modifiers:
        _complete_skipped_copy(code, instruction, f"!{is_legal}")


def _set_to_zero(code: Emitter, name: str, condition: str | None) -> None:
    type_name = code.scope.register_type(name) or ""
    bits = 32 if type_name.endswith("x2") else int(re.sub(r"\D", "", type_name) or 0)
    if bits == 8:
        code.add(f"cvt.u8.u32 {name}, 0;", only_if=condition)
    elif bits == 128:
        zero = code.compute("b64", "mov.u64", 0)
        code.add(f"mov.b128 {name}, {{{zero}, {zero}}};", only_if=condition)
    elif bits:
        code.add(f"mov.b{bits} {name}, 0;", only_if=condition)


def _complete_skipped_copy(code: Emitter, copy: Instruction, is_skipped: str) -> None:
    """Tell the barrier of a skipped bulk copy that its bytes have arrived, so that nobody waits for ever."""
    _, _, nbytes, barrier, *rest = copy.operands
    assert isinstance(barrier, Memory)
    pointer = code.pointer(barrier.base, Access(AccessKind.WRITE, "shared", barrier, 8, 8))
    address = code.compute("b32", "add.s32", pointer, barrier.offset)
    targets: list[tuple[str | None, str]] = [(is_skipped, address)]
    if "multicast::cluster" in copy.modifiers:
        mask, targets = code.compute("b32", "cvt.u32.u16", show(rest[0])), []
        for rank in range(_MAX_CLUSTER_BLOCKS):
            bit = code.compute("b32", "and.b32", mask, 1 << rank)
            is_owed = code.all_of([is_skipped, code.compute("pred", "setp.ne.u32", bit, 0)])
            targets.append((is_owed, code.compute("b32", "mapa.shared::cluster.u32", address, rank)))
    for condition, target in targets:
        operation = "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64"
        code.add(f"{operation} [{target}], {show(nbytes)};", only_if=condition)
