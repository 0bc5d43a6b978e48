"""The scalar video instructions. Each works on one byte, half or word of its operands.

Today's GPUs emulate them, and differ from the ISA in several corners. The code here follows an H100.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.instructions.compare import INTEGER_TESTS
from rawcuda.cpu.executor.instructions.integer import VIDEO_OPERATIONS
from rawcuda.cpu.executor.threads import ActiveThreads, Reader
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Name, Operand


class _Part(NamedTuple):
    """The bits of a register that a selector such as `.b1` chooses."""

    start: int
    bits: int


_WORD = _Part(0, 32)
_PARTS = {
    f"{letter}{n}": _Part(n * bits, bits) for letter, bits in (("b", 8), ("h", 16)) for n in range(32 // bits)
}


@lowers("vadd vsub vabsdiff vmin vmax vshl vshr vset")
def _scalar_video(decoder: Decoder) -> Step:
    name = decoder.opcode[1:]
    types = [decoder.choice("u32", "s32") for _ in range(2 if name == "set" else 3)]
    target, a, b, *rest = decoder.operands(3, 4)
    result_type, (left, right) = types[0], map(partial(_part_reader, decoder), (a, b), types[-2:])
    operation, saturates = _decode_operation(decoder, name), decoder.flag("sat")
    second = decoder.option("add", "min", "max")
    other = _part_reader(decoder, rest[0] if rest else 0, result_type)
    register, part = _without_selector(target)
    write, mask = decoder.write(register, "u32"), (1 << part.bits) - 1 << part.start
    bits = 32 if name in ("shl", "shr") else part.bits
    low, high = _limits(result_type, bits)
    # The ISA would move the result to `.h1`, but a GPU takes the upper half of the result as it is.
    shift = 0 if part == _PARTS["h1"] else part.start

    def saturate(values: Lanes) -> Lanes:
        if bits < 32:  # A negative value counts as too large.
            return np.where(values < 0, high, np.minimum(values, high))
        has_upper_limit = result_type == "s32" or name not in ("add", "absdiff")
        return np.clip(values, low, high if has_upper_limit else None)

    def step(threads: ActiveThreads) -> None:
        values, c = operation(left(threads), right(threads)).astype(np.int64), other(threads)
        values = saturate(values) if saturates else values
        if second:
            # Three operations keep only 32 bits, with a sign, even if the comparison then has none.
            dtype = np.int64 if result_type == "s32" else np.uint64
            values = values.astype(np.int32) if name in ("add", "sub", "shl") else values
            values = VIDEO_OPERATIONS[second](values.astype(dtype), c.astype(dtype)).view(np.int64)
        write(threads, values << shift & mask | c & ~mask)

    return step


def _limits(ptx_type: str, bits: int) -> tuple[int, int]:
    low = -(1 << bits - 1) if ptx_type == "s32" else 0
    return low, low + (1 << bits) - 1


def _decode_operation(decoder: Decoder, name: str) -> Callable[[Lanes, Lanes], Lanes]:
    if name == "set":
        return INTEGER_TESTS[decoder.choice(*INTEGER_TESTS)]
    if name not in ("shl", "shr"):
        return VIDEO_OPERATIONS[name]
    shift = np.left_shift if name == "shl" else np.right_shift
    clamps = decoder.choice("clamp", "wrap") == "clamp"
    # The result is a signed number of 34 bits.
    return lambda a, b: shift(a, np.minimum(b, 32) if clamps else b & 31) << 30 >> 30


@lowers("vmad")
def _multiply_and_add(decoder: Decoder) -> Step:
    _, *factor_types = (decoder.choice("u32", "s32") for _ in range(3))
    target, *operands = decoder.operands(4)
    minus_a, minus_b, minus_c = (isinstance(operand, Name) and operand.negated for operand in operands)
    result_type = "s32" if "s32" in factor_types or minus_a != minus_b or minus_c else "u32"
    readers = [
        _part_reader(decoder, *pair) for pair in zip(operands, [*factor_types, result_type], strict=True)
    ]
    plus_one, saturates = decoder.flag("po"), decoder.flag("sat")
    shift, write = int((decoder.option("shr7", "shr15") or "shr0")[3:]), decoder.write(target, "u32")

    def step(threads: ActiveThreads) -> None:
        # A GPU takes each whole word as signed, whatever its type.
        a, b, c = (read(threads).astype(np.int32).astype(np.int64) for read in readers)
        total = (-a if minus_a != minus_b else a) * b + (-c if minus_c else c) + plus_one
        total = (total.view(np.int64 if result_type == "s32" else np.uint64) >> shift).view(np.int64)
        write(threads, np.clip(total, *_limits(result_type, 32)) if saturates else total)

    return step


def _without_selector(operand: Operand) -> tuple[Operand, _Part]:
    if not isinstance(operand, Name):
        return operand, _WORD
    register, _, selector = operand.name.rpartition(".")
    return (Name(register), _PARTS[selector]) if selector in _PARTS else (Name(operand.name), _WORD)


def _part_reader(decoder: Decoder, operand: Operand, ptx_type: str) -> Reader:
    """Return a reader of the part that an operand selects, extended to 64 bits."""
    register, (start, bits) = _without_selector(operand)
    read = decoder.read(register, ptx_type)
    return lambda threads: (read(threads) << 32 - start - bits >> 32 - bits).astype(np.int64)
