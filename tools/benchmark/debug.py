"""What checking a kernel's accesses costs, beside compute-sanitizer."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import rawcuda
from rawcuda.shipped import ptx_path
from tools.benchmark.measure import Result, Target, interleaved

ELEMENTS, ALLOCATIONS, ROUNDS = 1 << 26, 1000, 21
PLAIN, CHECKED = "plain", "debug mode"


def axpy_to_completion(ctx: rawcuda.Context) -> Callable[[], None]:
    """With its two arrays in the midst of the other allocations."""
    others = [ctx.alloc(4096, np.uint8) for _ in range(ALLOCATIONS // 2)]
    y, x = ctx.alloc(ELEMENTS, np.float32), ctx.alloc(ELEMENTS, np.float32)
    others += (ctx.alloc(4096, np.uint8) for _ in range(ALLOCATIONS // 2 - 2))
    y.fill(0)
    x.fill(1)
    launch = ctx.load(ptx_path("vector")).kernels["axpy"].prepare(grid=ELEMENTS // 256, block=256)

    def run(_held: Any = others) -> None:
        launch(y, x, 2.0, ELEMENTS)
        ctx.stream.synchronize()

    return run


def run() -> Result:
    with (
        rawcuda.Context(driver="cuda") as plain,
        rawcuda.Context(driver=rawcuda.debug.Debugger("cuda")) as checked,
    ):
        seconds = interleaved(
            {PLAIN: axpy_to_completion(plain), CHECKED: axpy_to_completion(checked)}, ROUNDS
        )
    notes = []
    if shutil.which("compute-sanitizer"):
        done = subprocess.run(
            ["compute-sanitizer", sys.executable, "-m", __name__], capture_output=True, text=True, check=False
        )
        if figures := [line for line in done.stdout.splitlines() if not line.startswith("=")]:
            seconds["compute-sanitizer"] = float(figures[-1])
    if len(seconds) < 3:
        notes.append("compute-sanitizer is missing, or cannot run here")
    return Result(
        f"axpy of {ELEMENTS:,} values, from launch to completion, with {ALLOCATIONS:,} live allocations",
        "ms",
        {name: value * 1e3 for name, value in seconds.items()},
        [Target("checked over plain", seconds[CHECKED] / seconds[PLAIN], 5)],
        notes,
    )


if __name__ == "__main__":  # under the sanitizer
    with rawcuda.Context(driver="cuda") as context:
        print(interleaved({PLAIN: axpy_to_completion(context)}, 5)[PLAIN])
