"""Uploads and downloads of ragged rows, what their layout costs a kernel, and how trees scale."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import rawcuda
from rawcuda.cpu import CpuDriver
from rawcuda.shipped import ptx_path
from rawcuda.trees import Pointer, Struct
from tools.benchmark.measure import Result, Target, interleaved

ROWS, ROUNDS = 100_000, 5
TREE, FLAT, CUPY = "rawcuda, a tree", "rawcuda, flat form", "CuPy, row by row"


class Cell(Struct):
    """One node of a linked list."""

    value: np.int32
    next: Pointer[Cell]


def ragged_rows() -> list[Any]:
    random = np.random.default_rng(0)
    return [random.integers(0, 100, length, np.int32) for length in random.integers(1, 33, ROWS)]


def run_upload() -> Result:
    with rawcuda.Context(driver="cuda") as ctx:
        import cupy

        rows, made = ragged_rows(), list[object]()  # We free the results after the clock has stopped.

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


def run_growth() -> Result:
    """Time one operation among ten times as many nodes or trees. This is host work, so it needs no GPU."""
    cases = {
        "download one node of 20,000": (_download_one_node, 20_000),
        "follow one pointer of 20,000": (_follow_one_pointer, 20_000),
        "each step down a list of 1,000 nodes": (_walk_down_a_list, 1000),
        "each of 300 pointers to closed buffers": (_find_closed_buffers, 300),
        "each tree in a chain of 150, made and closed": (_make_and_close_a_chain, 150),
        "make, read and close one tree among 150": (_use_one_tree_of_many, 150),
    }
    figures = {}
    for name, (prepare, size) in cases.items():
        with rawcuda.Context(driver=CpuDriver()) as few, rawcuda.Context(driver=CpuDriver()) as many:
            (usual, usual_count), (larger, larger_count) = prepare(few, size), prepare(many, 10 * size)
            seconds = interleaved({"usual": usual, "larger": larger}, ROUNDS)
        figures[name] = (seconds["larger"] / larger_count) / (seconds["usual"] / usual_count)
    target = Target("the worst growth, where a search of everything would give 10,", max(figures.values()), 2)
    return Result(
        "The time of one operation at ten times the size", "times", figures, [target], shows_ratios=False
    )


# Each growth case returns the work to time, and the number of operations in it.
_Case = tuple[Callable[[], object], int]


def _download_one_node(ctx: rawcuda.Context, size: int) -> _Case:
    node = ctx.upload_tree([Cell(value, None) for value in range(size)])[size // 2]
    return lambda: [node.download() for _ in range(20)], 20


def _follow_one_pointer(ctx: rawcuda.Context, size: int) -> _Case:
    tree = ctx.upload_tree(list(np.ones((size, 4))))
    return lambda: [tree[size // 2] for _ in range(100)], 100


def _walk_down_a_list(ctx: rawcuda.Context, size: int) -> _Case:
    head = None
    for value in range(size):
        head = Cell(value, head)
    tree = ctx.upload_tree(head)

    def walk() -> None:
        node = tree
        while node:
            node = node["next"]

    return walk, size


def _find_closed_buffers(ctx: rawcuda.Context, size: int) -> _Case:
    buffers = [ctx.alloc(4, np.int32) for _ in range(size)]
    tree = ctx.upload_tree(buffers)
    for buffer in buffers:
        buffer.close()

    def download() -> None:
        with suppress(rawcuda.ClosedError):
            tree.download()

    return download, size


def _make_and_close_a_chain(ctx: rawcuda.Context, size: int) -> _Case:
    def make_and_close() -> None:
        head = ctx.alloc(4, np.int32)
        for _ in range(size):
            head = ctx.upload_tree([head])
        head.close()

    return make_and_close, size


def _use_one_tree_of_many(ctx: rawcuda.Context, size: int) -> _Case:
    shared = ctx.alloc(4, np.int32)
    ctx.resident.update({str(number): ctx.upload_tree([shared]) for number in range(size)})

    def use() -> None:
        for _ in range(20):
            with ctx.upload_tree([shared]) as tree:
                tree.download()

    return use, 20


def _against_cupy(what: str, seconds: dict[str, float], factor: int) -> Result:
    target = Target(f"{factor} times ours over CuPy's", factor * seconds[TREE] / seconds[CUPY], 1)
    title = f"{what} of {ROWS:,} rows of 1 to 32 int32 values, median of {ROUNDS}"
    return Result(title, "ms", {name: value * 1e3 for name, value in seconds.items()}, [target])


def _on_device(ctx: rawcuda.Context, launches: dict[str, Any], batch: int = 100) -> dict[str, float]:
    """Return the median microseconds of each launch. Launches queue behind a long fill, to hide the host."""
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
