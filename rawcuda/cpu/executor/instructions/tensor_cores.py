"""The matrix products `mma` and `wmma`.

The ISA does not say in what order, or how precisely, a tensor core adds its terms. Here they are added as
doubles, and the sum is rounded once. Only f64 is different: it is a chain of fused multiply-adds.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from rawcuda.cpu.executor import rounding
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.errors import UnknownInstructionError, UnsupportedError
from rawcuda.cpu.executor.fragments import (
    ELEMENT_BITS,
    Fragment,
    Shape,
    mma_fragment,
    quad_pair_fragment,
    wmma_fragment,
)
from rawcuda.cpu.executor.instructions.matrix_moves import move_fragment
from rawcuda.cpu.executor.instructions.warp import require_whole_warps
from rawcuda.cpu.executor.rounding import F64, FORMATS, MODES
from rawcuda.cpu.executor.threads import ActiveThreads, Reader
from rawcuda.cpu.memory import Lanes

_WIDE_SHAPES = "m16n16k16 m8n32k16 m32n8k16"
# These are the shapes that each type of A and B has, in `mma` and in `wmma`.
_SHAPES = {
    "f16": ("m8n8k4 m16n8k8 m16n8k16", _WIDE_SHAPES),
    "bf16": ("m16n8k8 m16n8k16", _WIDE_SHAPES),
    "tf32": ("m16n8k4 m16n8k8", "m16n16k8"),
    "f64": ("m8n8k4 m16n8k4 m16n8k8 m16n8k16", "m8n8k4"),
    **dict.fromkeys(("e4m3", "e5m2"), ("m16n8k16 m16n8k32", "")),
    **dict.fromkeys(("s8", "u8"), ("m8n8k16 m16n8k16 m16n8k32", _WIDE_SHAPES)),
    **dict.fromkeys(("s4", "u4"), ("m8n8k32 m16n8k32 m16n8k64", "m8n8k32")),
    "b1": ("m8n8k128 m16n8k128 m16n8k256", "m8n8k128"),
}
_FACTOR_TYPES, _SUM_TYPES = tuple(_SHAPES), ("f16", "f32", "f64", "s32")
# The matrices of this many threads fit in the cache.
_THREADS_AT_ONCE = 4096


@lowers("mma", converges=True)
def _mma(decoder: Decoder) -> Step:
    if any(modifier.startswith(("sp", "kind::")) for modifier in decoder.unread):
        raise UnsupportedError
    for required in ("sync", "aligned"):
        decoder.choice(required)
    by_rows = [True, *(decoder.choice("row", "col") == "row" for _ in "ab"), True]
    types = [decoder.choice(*choices) for choices in (_SUM_TYPES, _FACTOR_TYPES, _FACTOR_TYPES, _SUM_TYPES)]
    shape = _decode_shape(decoder, types[1:3])
    if shape == (8, 8, 4) and types[1] == "f16":
        return _product(decoder, *map(quad_pair_fragment, "cabc", types, by_rows))
    if by_rows[1:3] != [True, False]:
        raise UnknownInstructionError("this shape of 'mma' needs the layouts .row.col")
    return _product(decoder, *map(partial(mma_fragment, shape), "cabc", types))


@lowers("wmma", converges=True)
def _wmma(decoder: Decoder) -> Step:
    action = decoder.choice("load", "store", "mma")
    decoder.choice("sync")
    decoder.flag("aligned")
    by_rows = decoder.choice("row", "col") == "row"
    if action != "mma":
        matrix = decoder.choice(*("abc" if action == "load" else "d")).replace("d", "c")
        element_type = decoder.choice(*(_SUM_TYPES if matrix == "c" else _FACTOR_TYPES))
        shape = _decode_shape(decoder, [] if matrix == "c" else [element_type])
        return move_fragment(decoder, wmma_fragment(shape, matrix, element_type), by_rows, action == "load")
    decoder.choice("row", "col")  # A fragment is the same whichever way its matrix lay in memory.
    names_factors = sum(modifier in ELEMENT_BITS for modifier in decoder.unread) > 2
    result = decoder.choice(*_SUM_TYPES)
    factors = [decoder.choice(*_FACTOR_TYPES) if names_factors else "f16" for _ in "ab"]
    types, shape = [result, *factors, decoder.choice(*_SUM_TYPES)], _decode_shape(decoder, factors)
    return _product(decoder, *map(partial(wmma_fragment, shape), "cabc", types))


def _decode_shape(decoder: Decoder, factor_types: list[str]) -> Shape:
    """Consume a modifier such as `.m16n8k16`, which must be a shape that all the given types have."""
    shapes = {name: forms[decoder.opcode == "wmma"].split() for name, forms in _SHAPES.items()}
    valid = set().union(*shapes.values()).intersection(*(shapes[name] for name in factor_types))
    return Shape(*map(int, re.findall(r"\d+", decoder.choice(*sorted(valid)))))


def _product(decoder: Decoder, result: Fragment, *sources: Fragment) -> Step:
    """Return the step of D = A * B + C, given the fragments of the four."""
    multiply, (target, *operands) = _decode_arithmetic(decoder, result), decoder.operands(4)
    writers = [
        decoder.write(r, result.register_type) for r in decoder.elements(target, result.register_count)
    ]
    readers = [
        [decoder.read(r, source.register_type) for r in decoder.elements(operand, source.register_count)]
        for source, operand in zip(sources, operands, strict=True)
    ]

    def compute(threads: ActiveThreads) -> Iterator[list[Lanes]]:
        registers = [_read_all(threads, own) for own in readers]
        for first in range(0, len(threads.lanes), _THREADS_AT_ONCE):
            parts = ([values[first : first + _THREADS_AT_ONCE] for values in own] for own in registers)
            yield result.to_registers(multiply(*map(Fragment.to_numbers, sources, parts)))

    def step(threads: ActiveThreads) -> None:
        require_whole_warps(threads)
        for write, parts in zip(writers, zip(*compute(threads), strict=True), strict=True):
            write(threads, np.concatenate(parts))

    def spread(threads: ActiveThreads, inverted: ActiveThreads) -> list[Lanes]:
        a, b, c = (
            source.to_matrices(_read_all(threads, own)) != source.to_matrices(_read_all(inverted, own))
            for source, own in zip(sources, readers, strict=True)
        )
        # An element of D depends on a row of A, a column of B and one element of C.
        is_unknown = a.any(axis=2, keepdims=True) | b.any(axis=1, keepdims=True) | c
        return result.to_registers(-is_unknown.astype(f"u{result.bits // 8}"))

    decoder.spread_unknown = spread
    return step


def _read_all(threads: ActiveThreads, readers: list[Reader]) -> list[Lanes]:
    return [threads.broadcast(read(threads)) for read in readers]


def _decode_arithmetic(decoder: Decoder, result: Fragment) -> Callable[[Lanes, Lanes, Lanes], Lanes]:
    """Return the function that takes the values of A, B and C, and returns the bits of D."""
    if result.element_type == "f64":
        return partial(_multiply_doubles, decoder.option(*MODES) or "rn")
    if result.element_type != "s32":
        return lambda a, b, c: rounding.encode(a @ b + c, FORMATS[result.element_type])
    counts_differences = decoder.flag("popc") and decoder.choice("and", "xor") == "xor"
    saturates = decoder.flag("satfinite")

    def multiply_integers(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        total = c + (a @ (1 - b) + (1 - a) @ b if counts_differences else a @ b)
        return (
            (np.clip(total, -(2**31), 2**31 - 1) if saturates else total).astype(np.int64).astype(np.uint32)
        )

    return multiply_integers


def _multiply_doubles(mode: str, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    total = c.ravel()
    for k in range(a.shape[2]):
        left, right = np.broadcast_arrays(a[:, :, k, None], b[:, None, k])
        total = rounding.fused_multiply_add(F64, mode, left.ravel(), right.ravel(), total)
    return total.view(np.uint64)
