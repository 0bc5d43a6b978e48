"""Ragged rows up and down, and what the layout of rows means to a kernel."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import rawcuda
from rawcuda.shipped import ptx_path
from tools.benchmark.measure import Result, Target, interleaved

ROWS, ROUNDS = 100_000, 5
TREE, FLAT, CUPY = "rawcuda, a tree", "rawcuda, flat form", "CuPy, row by row"


def ragged_rows() -> list[Any]:
    random = np.random.default_rng(0)
    return [random.integers(0, 100, length, np.int32) for length in random.integers(1, 33, ROWS)]


def run_upload() -> Result:
    with rawcuda.Context(driver="cuda") as ctx:
        import cupy

        rows, made = ragged_rows(), list[object]()  # let go of only once the clock has stopped

        def row_by_row() -> None:
            on_device = [cupy.asarray(row) for row in rows]
            made.append((on_device, cupy.asarray(np.array([row.data.ptr for row in on_device], np.uint64))))
            cupy.cuda.Device().synchronize()

        candidates = {
            TREE: lambda: made.append(ctx.upload_tree(rows)),
            FLAT: lambda: made.append(ctx.upload_flat(rows)),
            CUPY: row_by_row,
        }
        return _against_cupy("Upload", interleaved(candidates, ROUNDS, made.clear), 40)


def run_download() -> Result:
    with rawcuda.Context(driver="cuda") as ctx:
        import cupy

        rows, made = ragged_rows(), list[object]()
        tree, flat, theirs = ctx.upload_tree(rows), ctx.upload_flat(rows), [cupy.asarray(row) for row in rows]
        if not all(map(np.array_equal, tree.download(), rows)):
            raise SystemExit("the rows came back changed")
        candidates = {
            TREE: lambda: made.append(tree.download()),
            FLAT: lambda: made.append(flat.download()),
            CUPY: lambda: made.append([row.get() for row in theirs]),
        }
        return _against_cupy("Download", interleaved(candidates, ROUNDS, made.clear), 20)


def run_flat() -> Result:
    with rawcuda.Context(driver="cuda") as ctx:
        kernels, rows = ctx.load(ptx_path("rows")).kernels, ragged_rows()
        sums, lengths = ctx.alloc(ROWS, np.int32), ctx.upload([len(row) for row in rows], np.int32)
        by_table, by_offsets = (
            kernels[name].prepare(grid=-(-ROWS // 256), block=256) for name in ("sum_rows", "sum_flat_rows")
        )
        launches = {
            "a table of pointers": partial(by_table, sums, ctx.upload_tree(rows), lengths, ROWS),
            "flat form": partial(by_offsets, sums, *ctx.upload_flat(rows), ROWS),
        }
        return Result(f"A kernel that sums {ROWS:,} ragged rows", "us", _on_device(ctx, launches), [])


def run_pitch() -> Result:
    with rawcuda.Context(driver="cuda") as ctx:
        kernels, launches = ctx.load(ptx_path("rows")).kernels, {}
        for columns in (20, 63):
            ways = {
                "row": kernels["bump_by_row"].prepare(grid=16, block=64),
                "element": kernels["bump_by_element"].prepare(grid=256, block=(64, 4)),
            }
            for way, launch in ways.items():
                for pitched in (False, True):
                    matrix = ctx.upload(
                        np.random.default_rng(0).random((1024, columns), np.float32), pitched=pitched
                    )
                    name = (
                        f"1024 x {columns}, a thread for each {way}, {'pitched' if pitched else 'unpitched'}"
                    )
                    launches[name] = partial(launch, matrix, columns, matrix.pitch_elements)
        return Result("A kernel that adds 1 to a float32 matrix", "us", _on_device(ctx, launches), [])


def _against_cupy(what: str, seconds: dict[str, float], factor: int) -> Result:
    target = Target(f"{factor} times ours over CuPy's", factor * seconds[TREE] / seconds[CUPY], 1)
    title = f"{what} of {ROWS:,} rows of 1 to 32 int32 values, median of {ROUNDS}"
    return Result(title, "ms", {name: value * 1e3 for name, value in seconds.items()}, [target])


def _on_device(ctx: rawcuda.Context, launches: dict[str, Any], batch: int = 100) -> dict[str, float]:
    """Median microseconds a launch. They queue behind a long fill, so that the host's pace does not count."""
    ballast = ctx.alloc(2**30, np.uint8)

    def timed(launch: Callable[[], None]) -> float:
        for _ in range(8):
            ballast.fill(1)
        start = ctx.stream.record()
        for _ in range(batch):
            launch()
        return ctx.stream.record().milliseconds_since(start) / batch * 1e3

    rounds = [[timed(launch) for launch in launches.values()] for _ in range(22)][1:]
    return dict(zip(launches, map(statistics.median, zip(*rounds, strict=True)), strict=True))
