"""Comparison and selection."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rawcuda.cpu.executor import rounding
from rawcuda.cpu.executor.instructions.floating import Reals
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.types import BITS, DTYPES, FLOATS, HALVES, INTEGERS, pack
from rawcuda.cpu.executor.wave import Step, Wave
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
_PLAIN = (*BITS, *INTEGERS, *FLOATS)


@lowers("setp")
def _set_predicate(site: Site) -> Step:
    target, *sources = site.operands(3, 4)
    outcomes, combined = _comparison(site, site.choice(*_PLAIN, *HALVES), sources)
    write, write_second = site.result_pair(target, "pred", "pred")
    has_second = getattr(target, "kind", "") == "|"

    def step(wave: Wave) -> None:
        first, *upper = outcomes(wave)
        one = combined(wave, first)
        if has_second:  # the upper half of a pair, or else the opposite
            write_second(wave, combined(wave, upper[0] if upper else ~first))
        write(wave, one)

    return step


@lowers("set")
def _set(site: Site) -> Step:
    target, *sources = site.operands(3, 4)
    result, kind = site.choice(*_PLAIN, *HALVES), site.choice(*_PLAIN, *HALVES)
    outcomes, combined = _comparison(site, kind, sources)
    write = site.write(target, result)
    if result in INTEGERS:
        truth = ~np.zeros(1, "u2" if kind.endswith("x2") else f"u{DTYPES[result].itemsize}")
    else:
        truth = rounding.encode(np.ones(1), rounding.FORMATS[result.removesuffix("x2")])
    return lambda wave: write(wave, pack([combined(wave, outcome) * truth for outcome in outcomes(wave)]))


@lowers("selp")
def _select(site: Site) -> Step:
    kind = site.choice(*_PLAIN)
    return site.compute(lambda a, b, first: np.where(first, a, b), kind, kind, kind, "pred")


@lowers("slct")
def _select_by_sign(site: Site) -> Step:
    kind, tested = site.choice(*_PLAIN), site.choice("s32", "f32")
    flushes = site.flag("ftz")

    def select(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return np.where((rounding.flush(c, rounding.F32) if flushes else c) >= 0, a, b)

    return site.compute(select, kind, kind, kind, tested)


@lowers("testp")
def _classify(site: Site) -> Step:
    kind = site.choice(*FLOATS)

    def is_subnormal(values: Lanes) -> Lanes:
        return (values != 0) & (np.abs(values) < rounding.FORMATS[kind].smallest_normal)

    tests: dict[str, Callable[[Lanes], Lanes]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda values: ~np.isnan(values),
        "notanumber": np.isnan,
        "normal": lambda values: np.isfinite(values) & ~is_subnormal(values),
        "subnormal": is_subnormal,
    }
    return site.compute(tests[site.choice(*tests)], "pred", kind)


def _comparison(
    site: Site, kind: str, sources: list[Operand]
) -> tuple[Callable[[Wave], list[Lanes]], Callable[[Wave, Lanes], Lanes]]:
    """The outcome for each half of the operands, and what combines one with the optional predicate."""
    left, right = (site.read(source, kind) for source in sources[:2])
    combine = site.option("and", "or", "xor")
    site.operands(4 if combine else 3)
    other = site.read(sources[2] if combine else 0, "pred")

    def combined(wave: Wave, outcome: Lanes) -> Lanes:
        return getattr(np, f"logical_{combine}")(outcome, other(wave)) if combine else outcome

    if kind in (*BITS, *INTEGERS):
        site.flag("ftz")
        test = INTEGER_TESTS[site.choice(*INTEGER_TESTS)]
        return lambda wave: [test(left(wave), right(wave))], combined
    test, reals = _FLOAT_TESTS[site.choice(*_FLOAT_TESTS)], Reals(kind, site.flag("ftz"))
    return lambda wave: list(map(test, reals.parts(left(wave)), reals.parts(right(wave)))), combined
