"""Time and memory at ten times the usual size. It uses the CPU driver, since the work is the host's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

import rawcuda
from rawcuda.trees import Pointer, Struct
from tools.benchmark.measure import Result, Target, interleaved, peak_bytes
from tools.benchmark.startup import repeated_kernels


class Link(Struct):
    value: np.int32
    next: Pointer[Link]


def run() -> Result:
    with (
        rawcuda.Context(driver="cpu") as ctx,
        rawcuda.Context(driver=rawcuda.debug.Debugger("cpu")) as checked,
    ):

        def round_trip(value: object) -> object:
            with ctx.upload_tree(value) as tree:
                return tree.download()

        def look_up_all(count: int) -> object:
            buffers = [ctx.alloc(4, np.int32) for _ in range(count)]
            found = [ctx.lookup(buffer.address + 4) for buffer in buffers]
            while buffers:
                buffers.pop().close()
            return found

        text = partial(repeated_kernels, "matrix")
        cases: dict[str, Callable[[int], Callable[[], object]]] = {
            "parse 1 MB of PTX": lambda times: partial(rawcuda.ptx.parse, text(times * 1_000_000)),
            "check and load 20 kB of PTX": lambda times: partial(checked.load, text(times * 20_000).encode()),
            "20,000 rows, up and down": lambda times: partial(round_trip, list(np.ones((times * 20_000, 8)))),
            "a list of 5,000 links, up and down": lambda times: partial(round_trip, _chain(times * 5000)),
            "1,000 buffers, made, found and closed": lambda times: partial(look_up_all, times * 1000),
        }
        figures: dict[str, float] = {}
        for name, make in cases.items():
            usual, larger = make(1), make(10)
            seconds = interleaved({"usual": usual, "larger": larger}, 3)
            figures[f"{name}: time"] = seconds["larger"] / seconds["usual"]
            figures[f"{name}: memory"] = peak_bytes(larger) / peak_bytes(usual)
    target = Target("the worst growth, where a square law would give 100,", max(figures.values()), 20)
    return Result("Growth at ten times the size", "times", figures, [target], shows_ratios=False)


def _chain(count: int) -> Link | None:
    head = None
    for value in range(count):
        head = Link(value, head)
    return head
