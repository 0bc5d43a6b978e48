"""Atomic updates. Threads that aim at one address take effect one after another, in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor import access, rounding
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.code import UnsupportedError
from rawcuda.cpu.executor.instructions.floating import Reals
from rawcuda.cpu.executor.instructions.memory import ORDERS, SCOPES, space_of
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.types import BITS, DTYPES, FLOATS, HALVES, INTEGERS
from rawcuda.cpu.executor.wave import Step, Wave
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Name


class _Update(NamedTuple):
    once: Callable[..., Lanes]  # from old values and operands, the new values
    # From one old value and many threads' operands, the value before each thread and after the last.
    in_turn: Callable[..., Lanes] | None = None


def _running(function: np.ufunc) -> _Update:
    return _Update(function, lambda old, b: function.accumulate(np.concatenate([old, b]), dtype=b.dtype))


def _swaps_in_turn(old: Lanes, expected: Lanes, new: Lanes) -> Lanes:
    values, start = np.empty(len(new) + 1, new.dtype), 0
    values[:] = old
    while (matches := (expected[start:] == values[start]) & (new[start:] != values[start])).any():
        start += int(matches.argmax()) + 1
        values[start:] = new[start - 1]
    return values


_UPDATES = {
    "add": _running(np.add),
    "min": _running(np.minimum),
    "max": _running(np.maximum),
    "and": _running(np.bitwise_and),
    "or": _running(np.bitwise_or),
    "xor": _running(np.bitwise_xor),
    "exch": _Update(lambda _old, b: b, lambda old, b: np.concatenate([old, b])),
    "cas": _Update(lambda old, b, c: np.where(old == b, c, old), _swaps_in_turn),
    "inc": _Update(lambda old, b: np.where(old >= b, 0, old + 1)),
    "dec": _Update(lambda old, b: np.where((old == 0) | (old > b), b, old - 1)),
}


@lowers("atom red")
def _atomic(site: Site) -> Step:
    if "async" in site.unread or "b128" in site.unread:
        raise UnsupportedError
    name, kind = site.choice(*_UPDATES), site.choice(*BITS, *INTEGERS, *FLOATS, *HALVES)
    count = int(vector[1]) if (vector := site.option("v2", "v4", "v8")) else 1
    returns, has_policy = site.opcode == "atom", "L2::cache_hint" in site.unread
    site.option(*ORDERS)
    site.option(*SCOPES)
    site.ignore("noftz", "L2::")
    operands = site.operands(returns + 2 + (name == "cas") + has_policy)
    place, *sources = operands[returns : len(operands) - has_policy]
    space, base, offset = site.address(place, space_of(site))
    readers = [[site.read(part, kind) for part in site.elements(source, count)] for source in sources]
    has_result = returns and operands[0] != Name("_")
    writers = [site.write(part, kind) for part in site.elements(operands[0], count)] if has_result else []

    dtype = DTYPES[kind]
    updating = Access(space, "atomic update", dtype.itemsize, count)
    updates = [_update_for(name, kind, flushes) for flushes in (True, False)]
    site.block.writes_memory = True
    if name in ("cas", "exch"):
        site.routine.services.add("lock")

    def step(wave: Wave) -> None:
        targets = access.locate(wave, updating, base(wave), offset)
        columns = [[wave.each(parts[number](wave)) for parts in readers] for number in range(count)]
        for number, values in enumerate(columns):
            before = np.empty(len(wave.lanes), dtype)
            for target in targets:
                pick = slice(None) if target.pick is None else target.pick
                index = wave.each(target.index) if target.pick is None else target.index
                update = updates[np.may_share_memory(target.view, wave.batch.shared.bytes)]
                before[pick] = _apply(
                    update, target.element(number).view(dtype), index, [v[pick] for v in values]
                )
            if writers:
                writers[number](wave, before)
        wave.batch.has_polled |= has_result

    return step


def _update_for(name: str, kind: str, flushes: bool) -> _Update:
    """In global memory, but not in shared, a float32 sum loses its subnormals."""
    update = _UPDATES[name]
    if kind not in (*HALVES, "f32"):
        return update
    reals = Reals(kind, flushes and kind == "f32")
    combine = {"min": np.fmin, "max": np.fmax}.get(name, lambda a, b: rounding.add(reals.form, "rn", a, b))

    def once(old: Lanes, b: Lanes) -> Lanes:
        return reals.whole(list(map(combine, reals.parts(old), reals.parts(b)))).view(old.dtype)

    def in_turn(old: Lanes, b: Lanes) -> Lanes:
        sums = np.add.accumulate(reals.parts(np.concatenate([old, b]))[0])
        return np.concatenate([old, reals.whole([sums[1:]]).view(old.dtype)])

    return _Update(once, in_turn if kind == "f32" else None)


def _apply(update: _Update, memory: Lanes, index: Lanes, operands: list[Lanes]) -> Lanes:
    """Update `memory[index]`, and give what each thread found there."""
    order = np.argsort(index, kind="stable")
    firsts = np.flatnonzero(np.diff(index[order], prepend=-1))
    ends = np.append(firsts[1:], len(index))
    before = np.empty(len(index), memory.dtype)

    # While there are many addresses, serve one thread at each. Then finish the few busy ones singly.
    while len(firsts) and not (update.in_turn and len(firsts) < (ends - firsts).max()):
        threads = order[firsts]
        before[threads] = old = memory[index[threads]]
        memory[index[threads]] = update.once(old, *(values[threads] for values in operands))
        unfinished = firsts + 1 < ends
        firsts, ends = firsts[unfinished] + 1, ends[unfinished]
    for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
        assert update.in_turn
        threads = order[first:end]
        values = update.in_turn(memory[index[threads[:1]]], *(values[threads] for values in operands))
        before[threads], memory[index[threads[0]]] = values[:-1], values[-1]
    return before
