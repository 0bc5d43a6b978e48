"""Time and memory at ten times the usual size. It uses the CPU driver, since the work is the host's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

import rawcuda
from rawcuda.trees import Pointer, Struct
from tools.benchmark.measure import Result, Target, interleaved, peak_bytes
from tools.benchmark.startup import repeated_kernels

_HEADER = ".version 8.0\n.target sm_50\n.address_size 64\n"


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

        def use_streams(count: int) -> None:
            cell, streams = ctx.alloc(1, np.int32), [ctx.create_stream() for _ in range(count)]
            for stream in streams:
                cell.fill(1, stream=stream)
            for stream in streams:
                cell.download()
                stream.close()

        def drain_pool(count: int) -> None:
            with ctx.create_pool(keep_bytes=0) as pool:
                buffers = [pool.alloc(index + 1, np.uint8) for index in range(count)]
                while buffers:
                    buffers.pop().close()

        def repoint_globals(count: int) -> Callable[[], None]:
            text = _HEADER + "".join(f".visible .global .align 8 .u64 g{i};\n" for i in range(count))
            pointers = list(ctx.load(text.encode()).globals.values())
            return lambda: _repoint(ctx, [pointer.point_to for pointer in pointers])

        def repoint_table(count: int) -> Callable[[], None]:
            text = f"{_HEADER}.visible .global .align 8 .u64 table[{count}];"
            table = ctx.load(text.encode()).globals["table"]
            return lambda: _repoint(ctx, [partial(table.point_to, offset=8 * i) for i in range(count)])

        text = partial(repeated_kernels, "matrix")
        cases: dict[str, Callable[[int], Callable[[], object]]] = {
            "parse 1 MB of PTX": lambda times: partial(rawcuda.ptx.parse, text(times * 1_000_000)),
            "check and load 20 kB of PTX": lambda times: partial(checked.load, text(times * 20_000).encode()),
            "20,000 rows, up and down": lambda times: partial(round_trip, list(np.ones((times * 20_000, 8)))),
            "a list of 5,000 links, up and down": lambda times: partial(round_trip, _chain(times * 5000)),
            "1,000 buffers, made, found and closed": lambda times: partial(look_up_all, times * 1000),
            "50 streams, made, used and closed": lambda times: partial(use_streams, times * 50),
            "200 buffers from a pool that keeps nothing": lambda times: partial(drain_pool, times * 200),
            "50 pointer globals, repointed": lambda times: repoint_globals(times * 50),
            "a table of 200 pointers, repointed": lambda times: repoint_table(times * 200),
        }
        figures: dict[str, float] = {}
        for name, make in cases.items():
            usual, larger = make(1), make(10)
            seconds = interleaved({"usual": usual, "larger": larger}, 3)
            figures[f"{name}: time"] = seconds["larger"] / seconds["usual"]
            figures[f"{name}: memory"] = peak_bytes(larger) / peak_bytes(usual)
    target = Target("the worst growth, where a square law would give 100,", max(figures.values()), 20)
    return Result("Growth at ten times the size", "times", figures, [target], shows_ratios=False)


def _repoint(ctx: rawcuda.Context, setters: list[Callable[[rawcuda.Buffer], None]]) -> None:
    for point_to in setters:
        point_to(ctx.alloc(4, np.float32))


def _chain(count: int) -> Link | None:
    head = None
    for value in range(count):
        head = Link(value, head)
    return head
