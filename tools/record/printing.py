"""Runs printf cases in a kernel. `python -m tools.record.printing` prints the input for `record`."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

import rawcuda


class Case(NamedTuple):
    """One call of printf. `types` has a `struct` format character for each argument, or "s" for a string."""

    template: str
    types: str = ""
    arguments: tuple[object, ...] = ()

    def __str__(self) -> str:
        return f"{self.template} {list(dict.fromkeys(self.arguments))}"


# After each case, the kernel prints the return value of its printf between the characters 30 and 31.
_KERNEL = b"""
.version 8.0
.target sm_50
.address_size 64
.extern .func (.param .b32 count) vprintf(.param .b64 template, .param .b64 arguments);
.global .b8 trailer[] = {30, 37, 100, 31, 0};
.entry print(.param .u64 template, .param .u64 arguments) {
    .reg .b64 a, b; .reg .b32 count; .local .align 8 .b32 saved;
    ld.param.u64 a, [template]; ld.param.u64 b, [arguments];
    call (count), vprintf, (a, b);
    st.local.b32 [saved], count; cvta.global.u64 a, trailer; cvta.local.u64 b, saved;
    call (count), vprintf, (a, b);
}
"""
_FLAGS = ("", "-", "+", " ", "#", "0", "-0", "+0", "#0")


def cases() -> Iterator[Case]:
    """Yield calls that CUDA's printf supports. A GPU prints junk for `%zu`, `%.*f` or a 33rd argument."""
    for letters, kind, values in [
        ("diuoxX", "i", (0, -42, 9)),
        ("feEgGaA", "d", (0.0, -1234.5678, 5e-324, math.inf, math.nan)),
        ("c", "i", (65,)),
        ("s", "s", ("", "some text", None)),
        ("p", "Q", (0, 0xABC0)),
    ]:
        for letter, value, precision in itertools.product(letters, values, ("", ".0", ".3")):
            conversions = [f"%{flag}{width}{precision}{letter}" for flag in _FLAGS for width in ("", "8")]
            yield Case("|".join(conversions), kind * len(conversions), (value,) * len(conversions))
    for size, letter in itertools.product(("h", "l", "ll"), "dx"):
        kind, value = ("i", -0x12345678) if size == "h" else ("q", -0x123456789A)
        yield Case(f"%{size}{letter}|%d", f"{kind}ii", (value, 7, 8))
    for template in ("%lf", "%hf", "%F", "%.f", "%.60f", "%200.1f"):
        yield Case(f"{template}|%d", "dii", (1234.1, 7, 8))
    for template, width in itertools.product(("%*d", "%-*d", "%0*x", "%*c"), (5, -5)):
        yield Case(f"{template}|%d", "iiii", (width, 66, 3, 4))
    yield Case("%*f|%d", "idi", (12, 1.5, 7))
    yield Case("%*s|%d", "isi", (6, "abc", 7))
    for template in ("", "plain", "%%|%d", "%5%|%d", "%y|%d", "%5y|%d", "%d%", "%d%5", "% |%d"):
        yield Case(template, "ii", (7, 8))
    yield Case("%lc|%d|%d", "iiiiii", (5, 66, 3, 4, 9, 10))
    yield Case("a%cb|%d", "ii", (0, 7))
    yield Case("%c%c", "ii", (0xC3, 0xA9))
    yield Case("%d|%f|%c|%lld|%hd|%s", "idiqis", (1, 2.0, 51, 4, 5, "six"))
    yield Case("%s|%3s", "ss", ("%d é", "é"))
    yield Case("%d," * 32, "i" * 32, tuple(range(32)))


def run(ctx: rawcuda.Context, calls: Iterable[Case]) -> None:
    """Make each call from a kernel. The output goes to the process's standard output."""
    with ctx.load(_KERNEL) as module:
        for call in calls:
            strings = [text for text in (call.template, *call.arguments) if isinstance(text, str)]
            buffers = {text: ctx.upload(text.encode() + b"\0") for text in strings}
            values = [buffers[v].address if isinstance(v, str) else v for v in call.arguments]
            packed = struct.pack(
                call.types.replace("s", "Q") + "64x", *(0 if v is None else v for v in values)
            )
            arguments = ctx.upload(np.frombuffer(packed, np.uint8))
            module.kernels["print"].launch(buffers[call.template], arguments, grid=1, block=1)
            ctx.synchronize()


def parse_output(output: str) -> list[tuple[str, int]]:
    """Return the text and the return value of each call that `run` made."""
    calls = (call.partition("\x1e") for call in output.split("\x1f")[:-1])
    return [(text, int(count)) for text, _, count in calls]


def record(output: str) -> dict[str, list[object]]:
    """Return the text and the return value of each of `cases()`, from the output of running them."""
    return {str(case): list(result) for case, result in zip(cases(), parse_output(output), strict=True)}


if __name__ == "__main__":
    with rawcuda.Context() as context:
        run(context, cases())
