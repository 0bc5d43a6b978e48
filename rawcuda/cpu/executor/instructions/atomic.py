"""Atomic instructions. Threads that update the same address take effect in the order of their indices."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor import access, rounding
from rawcuda.cpu.executor.access import Access, Target, Update
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import SINK, Decoder, lowers
from rawcuda.cpu.executor.errors import UnknownInstructionError
from rawcuda.cpu.executor.instructions.floating import FloatType, min_or_max
from rawcuda.cpu.executor.instructions.memory import decode_access
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.executor.types import BITS, DTYPES, FLOATS, HALVES, INTEGERS
from rawcuda.cpu.memory import Lanes


class _Operation(NamedTuple):
    """An atomic operation, in the two forms that `_apply` uses.

    `elementwise` takes the old values at distinct addresses and one thread's operands for each, and returns
    the new values. `sequential` takes the old value at one address and many threads' operands. It returns the
    value that each thread finds there, followed by the final value.
    """

    elementwise: Callable[..., Lanes]
    sequential: Callable[..., Lanes] | None = None


def _from_ufunc(function: np.ufunc) -> _Operation:
    return _Operation(function, lambda old, b: function.accumulate(np.concatenate([old, b]), dtype=b.dtype))


def _compare_and_swap_in_sequence(old: Lanes, expected: Lanes, new: Lanes) -> Lanes:
    values, start = np.empty(len(new) + 1, new.dtype), 0
    values[:] = old
    # Each iteration skips to the next thread that changes the value.
    while (changes := (expected[start:] == values[start]) & (new[start:] != values[start])).any():
        start += int(changes.argmax()) + 1
        values[start:] = new[start - 1]
    return values


_OPERATIONS = {
    "add": _from_ufunc(np.add),
    "min": _from_ufunc(np.minimum),
    "max": _from_ufunc(np.maximum),
    "and": _from_ufunc(np.bitwise_and),
    "or": _from_ufunc(np.bitwise_or),
    "xor": _from_ufunc(np.bitwise_xor),
    "exch": _Operation(lambda _old, b: b, lambda old, b: np.concatenate([old, b])),
    "cas": _Operation(lambda old, b, c: np.where(old == b, c, old), _compare_and_swap_in_sequence),
    "inc": _Operation(lambda old, b: np.where(old >= b, 0, old + 1)),
    "dec": _Operation(lambda old, b: np.where((old == 0) | (old > b), b, old - 1)),
}
REDUCTIONS = tuple(name for name in _OPERATIONS if name not in ("exch", "cas"))
_HALVES_OF_128_BITS = np.dtype([("low", "u8"), ("high", "u8")])


@lowers("atom red")
def _atomic(decoder: Decoder) -> Step:
    """`red` is `atom` without the first operand, which receives the old value."""
    name, ptx_type = decoder.choice(*_OPERATIONS), decoder.choice(*BITS, *INTEGERS, *FLOATS, *HALVES, "b128")
    decoder.flag("noftz")
    is_wide = ptx_type == "b128"
    if is_wide and name in REDUCTIONS:
        raise UnknownInstructionError(f"'{decoder.opcode}.{name}' cannot have the type .b128")
    ptx_type, length = ("b64", 2) if is_wide else (ptx_type, decoder.vector_length())
    is_atom, has_policy = decoder.opcode == "atom", "L2::cache_hint" in decoder.unread
    operands = decoder.operands(is_atom + 2 + (name == "cas") + has_policy)
    address, *sources = operands[is_atom : len(operands) - has_policy]
    updating, (_, base, offset, _) = decode_access(decoder, "atomic update", address, ptx_type, length)
    readers = [
        [decoder.read(part, ptx_type) for part in decoder.elements(source, length)] for source in sources
    ]
    has_result = is_atom and operands[0] != SINK
    writers = (
        [decoder.write(part, ptx_type) for part in decoder.elements(operands[0], length)]
        if has_result
        else []
    )

    decoder.block.writes_memory = True
    decoder.routine.may_poll |= has_result
    decoder.routine.may_spin_on_lock |= name in ("cas", "exch")

    def apply(threads: ActiveThreads, targets: list[Target]) -> Update:
        # All operands are read before any result is written, since they may be the same registers.
        elements = [[threads.broadcast(parts[n](threads)) for parts in readers] for n in range(length)]
        if is_wide:
            found = _update_wide(threads, targets, name, elements)
        else:
            found = _update_elements(threads, targets, name, ptx_type, elements, flushes=True)
        for write, old in zip(writers, found, strict=False):
            write(threads, old)
        threads.batch.has_polled |= has_result
        if name != "cas":
            return Update(name, elements[0], found[0])
        expected, new = np.swapaxes(elements, 0, 1)
        return Update(
            name, elements[0], found[0], (found == expected).all(axis=0) & (found != new).any(axis=0)
        )

    return lambda threads: access.update(threads, updating, base(threads), offset, apply)


def reduce_into(
    threads: ActiveThreads,
    updating: Access,
    addresses: Lanes,
    name: str,
    ptx_type: str,
    values: list[Lanes],
    flushes: bool,
) -> None:
    """Do what `red` does, for another instruction. `values` has an array for each element of the vector."""

    def apply(threads: ActiveThreads, targets: list[Target]) -> Update:
        found = _update_elements(threads, targets, name, ptx_type, [[own] for own in values], flushes)
        return Update(name, values[:1], found[0])

    access.update(threads, updating, addresses, 0, apply)


def _update_elements(
    threads: ActiveThreads,
    targets: list[Target],
    name: str,
    ptx_type: str,
    elements: list[list[Lanes]],
    flushes: bool,
) -> Lanes:
    """Update each element of a vector with its operands, and return a row of old values for each."""
    found = np.zeros((len(elements), len(threads.lanes)), DTYPES[ptx_type])
    for target in targets:
        # A GPU may flush the subnormals of a float32 sum in global memory, but never in shared memory.
        operation = _operation_for(name, ptx_type, flushes and target.store is not threads.batch.shared)
        for number, (operands, old) in enumerate(zip(elements, found, strict=True)):
            _apply_at(threads, target, operation, target.element(number).view(old.dtype), operands, old)
    return found


def _update_wide(
    threads: ActiveThreads, targets: list[Target], name: str, halves: list[list[Lanes]]
) -> Lanes:
    """Do what `_update_elements` does, for the two halves of a 128-bit value, which change together."""
    operands = [
        np.stack(pair, axis=1).view(_HALVES_OF_128_BITS).ravel() for pair in zip(*halves, strict=True)
    ]
    found = np.zeros(len(threads.lanes), _HALVES_OF_128_BITS)
    for target in targets:
        # An index counts words, so the items of this view overlap.
        memory = np.ndarray(len(target.view) - 1, _HALVES_OF_128_BITS, target.view, strides=(8,))
        _apply_at(threads, target, _OPERATIONS[name], memory, operands, found)
    return np.array([found["low"], found["high"]])


def _apply_at(
    threads: ActiveThreads,
    target: Target,
    operation: _Operation,
    memory: Lanes,
    operands: list[Lanes],
    old: Lanes,
) -> None:
    """Serve the threads of one target, and put the values that they find in `old`."""
    positions = slice(None) if target.positions is None else target.positions
    index = threads.broadcast(target.index) if target.positions is None else target.index
    old[positions] = _apply(operation, memory, index, [values[positions] for values in operands])


@cache
def _operation_for(name: str, ptx_type: str, flushes_f32: bool) -> _Operation:
    """Return an operation for a type. The narrow float types need the GPU's rounding and NaNs."""
    if ptx_type not in (*HALVES, "f32"):
        return _OPERATIONS[name]
    floats = FloatType(ptx_type, flushes_f32 and ptx_type == "f32")
    combine = (
        partial(rounding.add, floats.format, "rn") if name == "add" else partial(min_or_max, name == "min")
    )

    def elementwise(old: Lanes, b: Lanes) -> Lanes:
        return floats.encode(list(map(combine, floats.decode(old), floats.decode(b)))).view(old.dtype)

    def sequential(old: Lanes, b: Lanes) -> Lanes:
        sums = np.add.accumulate(floats.decode(np.concatenate([old, b]))[0])
        return np.concatenate([old, floats.encode([sums[1:]]).view(old.dtype)])

    return _Operation(elementwise, sequential if ptx_type == "f32" else None)


def _apply(operation: _Operation, memory: Lanes, index: Lanes, operands: list[Lanes]) -> Lanes:
    """Update `memory[index]` for each thread in turn, and return the value that each thread found there."""
    # After sorting, the threads of each address are one run of `order`, from `firsts` to `ends`.
    order = np.argsort(index, kind="stable")
    firsts = np.flatnonzero(np.diff(index[order], prepend=-1))
    ends = np.append(firsts[1:], len(index))
    found = np.empty(len(index), memory.dtype)

    # While there are many short runs, it is quickest to serve the first thread of every run at once.
    while len(firsts) and not (operation.sequential and len(firsts) < (ends - firsts).max()):
        served = order[firsts]
        found[served] = old = memory[index[served]]
        memory[index[served]] = operation.elementwise(old, *(values[served] for values in operands))
        is_unfinished = firsts + 1 < ends
        firsts, ends = firsts[is_unfinished] + 1, ends[is_unfinished]
    # The few long runs that remain are each served whole.
    for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
        assert operation.sequential
        served = order[first:end]
        history = operation.sequential(memory[index[served[:1]]], *(values[served] for values in operands))
        found[served], memory[index[served[0]]] = history[:-1], history[-1]
    return found
