"""What it costs to get a kept entry, and to keep many."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import rawcuda
from tools.benchmark.measure import Result, Target, interleaved

ROUNDS, ENTRIES = 11, 1000


def run_get() -> Result:
    with rawcuda.Context(driver="cuda") as ctx, _own_keeper(ctx) as keeper:
        array, made = np.arange(1 << 29), list[rawcuda.Buffer]()
        keeper.put("array", array)
        with keeper.get("array") as kept:
            if kept[-1].download() != array[-1]:
                raise SystemExit("the entry came back changed")

        def close() -> None:
            """So that each get maps the entry anew."""
            made.pop().close()

        candidates = {
            "keeper.get": lambda: made.append(keeper.get("array")),
            "ctx.upload": lambda: made.append(ctx.upload(array)),
        }
        figures = {name: seconds * 1e3 for name, seconds in interleaved(candidates, ROUNDS, close).items()}
        target = Target("a get, in ms,", figures["keeper.get"], 2)
        return Result(f"Having 4 GiB on the device, median of {ROUNDS}", "ms", figures, [target])


def run_daemon() -> Result:
    with rawcuda.Context(driver="auto") as ctx, _own_keeper(ctx) as keeper:
        status = Path(f"/proc/{keeper._connection.process}/status")

        def resident() -> float:
            return int(re.findall(r"VmRSS:\s*(\d+)", status.read_text())[0]) * 1024 / 1e6

        figures = {"empty": resident()}
        for number in range(ENTRIES):
            keeper.put(f"entry {number}", np.zeros((100, 100), np.float32))
        keeper.names()
        figures[f"{ENTRIES:,} entries"] = full = resident()
        return Result("The daemon's resident memory", "MB", figures, [Target("that, in MB,", full, 50)])


@contextmanager
def _own_keeper(ctx: rawcuda.Context) -> Iterator[rawcuda.Keeper]:
    with tempfile.TemporaryDirectory() as folder:
        keeper = rawcuda.Keeper(ctx, path=Path(folder, "keeper"))
        try:
            yield keeper
        finally:
            keeper._connection.ask("stop", force=True)
