"""The instructions that compare values, and those that select one of two values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rawcuda.cpu.executor import rounding
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, is_pair, lowers
from rawcuda.cpu.executor.instructions.floating import FloatType
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.executor.types import BITS, DTYPES, FLOATS, HALVES, INTEGERS, pack
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Operand

_Test = Callable[[Lanes, Lanes], Lanes]

INTEGER_TESTS: dict[str, _Test] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
# A test whose name ends in "u" is unordered, which means that it is true if either operand is NaN.
_FLOAT_TESTS: dict[str, _Test] = {
    **{name: INTEGER_TESTS[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_SCALAR_TYPES = (*BITS, *INTEGERS, *FLOATS)


@lowers("setp")
def _set_predicate(decoder: Decoder) -> Step:
    target, *sources = decoder.operands(3, 4)
    compare, combined = _decode_comparison(decoder, decoder.choice(*_SCALAR_TYPES, *HALVES), sources)
    write, write_second = decoder.write_pair(target, "pred", "pred")
    has_second = is_pair(target)

    def step(threads: ActiveThreads) -> None:
        first, *upper = compare(threads)
        one = combined(threads, first)
        if has_second:
            # For a packed type the second result is that of the upper halves. Otherwise it is the negation.
            write_second(threads, combined(threads, upper[0] if upper else ~first))
        write(threads, one)

    return step


@lowers("set")
def _set(decoder: Decoder) -> Step:
    target, *sources = decoder.operands(3, 4)
    result, ptx_type = decoder.choice(*_SCALAR_TYPES, *HALVES), decoder.choice(*_SCALAR_TYPES, *HALVES)
    compare, combined = _decode_comparison(decoder, ptx_type, sources)
    write = decoder.write(target, result)
    # True is all ones in an integer result, and 1.0 in a float result.
    if result in INTEGERS:
        true_value = ~np.zeros(1, "u2" if ptx_type.endswith("x2") else f"u{DTYPES[result].itemsize}")
    else:
        true_value = rounding.encode(np.ones(1), rounding.FORMATS[result.removesuffix("x2")])
    return lambda threads: write(
        threads, pack([combined(threads, outcome) * true_value for outcome in compare(threads)])
    )


@lowers("selp")
def _select(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*_SCALAR_TYPES)
    return decoder.compute(lambda a, b, first: np.where(first, a, b), ptx_type, ptx_type, ptx_type, "pred")


@lowers("slct")
def _select_by_sign(decoder: Decoder) -> Step:
    ptx_type, tested = decoder.choice(*_SCALAR_TYPES), decoder.choice("s32", "f32")
    flushes = decoder.flag("ftz")

    def select(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return np.where((rounding.flush(c, rounding.F32) if flushes else c) >= 0, a, b)

    return decoder.compute(select, ptx_type, ptx_type, ptx_type, tested)


@lowers("testp")
def _classify(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*FLOATS)

    def is_subnormal(values: Lanes) -> Lanes:
        return (values != 0) & (np.abs(values) < rounding.FORMATS[ptx_type].smallest_normal)

    tests: dict[str, Callable[[Lanes], Lanes]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda values: ~np.isnan(values),
        "notanumber": np.isnan,
        "normal": lambda values: np.isfinite(values) & ~is_subnormal(values),
        "subnormal": is_subnormal,
    }
    return decoder.compute(tests[decoder.choice(*tests)], "pred", ptx_type)


def _decode_comparison(
    decoder: Decoder, ptx_type: str, sources: list[Operand]
) -> tuple[Callable[[ActiveThreads], list[Lanes]], Callable[[ActiveThreads, Lanes], Lanes]]:
    """Decode what `set` and `setp` have in common, and return two functions.

    The first compares the operands, and returns one outcome, or two for a packed type such as `.f16x2`. The
    second combines an outcome with the optional predicate operand.
    """
    left, right = (decoder.read(source, ptx_type) for source in sources[:2])
    combine = decoder.option("and", "or", "xor")
    decoder.operands(4 if combine else 3)
    other = decoder.read(sources[2] if combine else 0, "pred")

    def combined(threads: ActiveThreads, outcome: Lanes) -> Lanes:
        return getattr(np, f"logical_{combine}")(outcome, other(threads)) if combine else outcome

    if ptx_type in (*BITS, *INTEGERS):
        decoder.flag("ftz")
        test = INTEGER_TESTS[decoder.choice(*INTEGER_TESTS)]
        return lambda threads: [test(left(threads), right(threads))], combined
    test, floats = _FLOAT_TESTS[decoder.choice(*_FLOAT_TESTS)], FloatType(ptx_type, decoder.flag("ftz"))
    return lambda threads: list(
        map(test, floats.decode(left(threads)), floats.decode(right(threads)))
    ), combined
