"""The time and memory that the CPU driver needs to look for races, beside a plain run of the same kernels."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rawcuda
from rawcuda.cpu import CpuDriver
from rawcuda.shipped import ptx_path
from tools.benchmark.measure import Result, Target, interleaved, peak_bytes

THREADS = 2**20
Work = dict[str, Callable[[], None]]


def _context(**options: bool) -> rawcuda.Context:
    """Return a context on a new CPU driver, which is in debug mode if there are any options."""
    driver = CpuDriver()
    return rawcuda.Context(
        driver=rawcuda.debug.Debugger(driver, launch_wait_ms=600_000, **options) if options else driver
    )


def _work(ctx: rawcuda.Context, scale: int = 1) -> Work:
    """Return a function for each kernel, which runs it to the end. `scale` multiplies the work."""
    sources = ptx_path("vector"), ptx_path("matrix"), rawcuda.compile_ptx(Path(__file__).with_suffix(".cu"))
    kernels = {name: kernel for source in sources for name, kernel in ctx.load(source).kernels.items()}
    count, random = scale * THREADS, np.random.default_rng(0)
    y, x = map(ctx.upload, random.random((2, count), np.float32))
    keys, zeros = ctx.upload(random.integers(0, 4096, count, np.int32)), ctx.upload(np.zeros(count, np.int32))
    out, locks, total = ctx.upload(np.zeros(count, np.int32)), zeros[-4096:], ctx.upload(np.float32(0))
    counter, line = ctx.alloc(1, np.int32), {"grid": count // 256, "block": 256}

    def finished(name: str, *arguments: Any, **geometry: Any) -> None:
        counter.write([0])
        kernels[name].launch(*arguments, **geometry)
        ctx.synchronize()

    def square(name: str, side: float, *arguments: object) -> Callable[[], None]:
        tiles = int(side) // 16
        return partial(finished, name, *arguments, 16 * tiles, grid=(tiles, tiles), block=(16, 16))

    return {
        "axpy": partial(finished, "axpy", y, x, 2, count, **line),
        "stencil": square("stencil", count**0.5, y, x),
        "transpose": square("transpose", count**0.5, y, x),
        "plain product": square("plain_product", 192 * scale ** (1 / 3), y, x, x),
        "tiled product": square("multiply", 256 * scale ** (1 / 3), y, x, x),
        "sum with barriers": partial(finished, "sum", total, x, count, **line),
        "sum with shuffles": partial(finished, "row_sums", y, x.address, grid=count // 1024, block=256),
        "scan with __syncwarp": partial(finished, "warp_scan", out, keys, **line),
        "histogram": partial(finished, "histogram", out, keys, **line),
        "last-block sum": partial(finished, "last_block_sum", total, y, counter, x, **line),
        "grid sync": partial(
            finished, "diffuse", y, counter, 50 * scale, grid=8, block=256, cooperative=True
        ),
        "4,096 locks": partial(finished, "locked_bins", out, locks, keys, grid=128 * scale, block=256),
        "one lock": partial(finished, "locked_bins", out, locks, zeros, grid=2 * scale, block=256),
    }


def run() -> Result:
    with (
        _context() as plain,
        _context(races=True) as racing,
        _context(races=True, uninitialized=True) as both,
    ):
        modes = {"plain": _work(plain), "races": _work(racing), "both": _work(both)}
        seconds = {
            name: interleaved({mode: modes[mode][name] for mode in modes}, 5) for name in modes["plain"]
        }
    ratios = {name: times["races"] / times["plain"] for name, times in seconds.items()}
    with_both = [times["both"] / times["plain"] for times in seconds.values()]
    notes = [
        f"the geometric mean is {statistics.geometric_mean(ratios.values()):.1f}",
        f"with `uninitialized` too, it is {statistics.geometric_mean(with_both):.1f}, "
        f"and the worst is {max(with_both):.1f}",
    ]
    targets = [Target("the worst ratio", max(ratios.values()), 5)]
    return Result(
        "Time with `races` over that of a plain run", "times", ratios, targets, notes, shows_ratios=False
    )


def run_growth() -> Result:
    def costs(scale: int) -> dict[str, tuple[float, int]]:
        with _context(races=True) as ctx:
            return {
                name: (_processor_seconds(launch), peak_bytes(launch))
                for name, launch in _work(ctx, scale).items()
            }

    small, large = costs(1), costs(10)
    slowdowns = {name: large[name][0] / small[name][0] for name in small}
    growth = max(large[name][1] / small[name][1] for name in small)
    notes = [
        f"{name} needs {small[name][1] >> 20} MiB, and then {large[name][1] >> 20} MiB" for name in small
    ]
    targets = [Target("the worst growth in memory", growth, 11)]
    return Result(
        "Time with `races` for ten times the work", "times", slowdowns, targets, notes, shows_ratios=False
    )


def _processor_seconds(work: Callable[[], None]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start
