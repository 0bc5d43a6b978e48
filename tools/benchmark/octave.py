"""What driving the server from Octave adds, on a GPU if there is one and else on the CPU driver."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import rawcuda
from rawcuda.shipped import ptx_path
from tools.benchmark.measure import Result, Target, interleaved

MEGABYTES, LAUNCHES = 256, 1001


def run() -> Result:
    if not shutil.which("octave-cli"):
        raise ModuleNotFoundError("Octave is not installed")
    with rawcuda.Context(driver="auto") as ctx:
        axpy, x = ctx.load(ptx_path("vector")).kernels["axpy"], ctx.upload(np.ones(32, np.float32))

        def launch() -> None:
            axpy.launch(x, x, 0.5, 32, grid=1, block=32)
            ctx.stream.synchronize()

        direct, device = interleaved({"": launch}, LAUNCHES)[""], ctx.device.name
    variables = {
        "RAWCUDA_PYTHON": sys.executable,
        "RAWCUDA_DRIVER": "auto",
        "KERNELS": str(ptx_path("vector")),
    }
    variables |= {"MEGABYTES": str(MEGABYTES), "LAUNCHES": str(LAUNCHES)}
    command: list[str | Path] = [
        "octave-cli",
        "-q",
        "--no-history",
        "-p",
        Path(rawcuda.__file__).with_name("octave"),
        Path(__file__).with_suffix(".m"),
    ]
    printed = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout
    through_octave, up, down = map(float, printed.split())
    figures = {
        "a launch and its wait, from Python": direct,
        "the same from Octave": through_octave,
        f"{MEGABYTES} MB up": up,
        f"{MEGABYTES} MB down": down,
    }
    return Result(
        f"From Octave, on {device}",
        "ms",
        {name: seconds * 1e3 for name, seconds in figures.items()},
        [
            Target("what Octave adds to a launch, in ms,", (through_octave - direct) * 1e3, 1),
            Target("300 MB/s over the slower rate", 300 / (MEGABYTES / max(up, down)), 1),
        ],
        shows_ratios=False,
    )
