"""The CPU driver's speed, and its working memory."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import rawcuda
from rawcuda.shipped import ptx_path
from tools.benchmark.measure import Result, Target, interleaved, peak_bytes

THREADS, SIDE = 2**20, 512
SIMULATED_THREADS = 2**14

# The simulator is chosen when Numba is imported, so it gets a process of its own.
_SIMULATED_AXPY = f"""
import statistics, timeit
import numpy as np
from numba import cuda

@cuda.jit
def axpy(y, x, a, n):
    i = cuda.grid(1)
    if i < n:
        y[i] += a * x[i]

y, x = np.random.default_rng(0).random((2, {SIMULATED_THREADS}), np.float32)
launch = lambda: axpy[len(y) // 256, 256](y, x, np.float32(2), len(y))
print(statistics.median(timeit.repeat(launch, number=1, repeat=3)))
"""


def run() -> Result:
    with rawcuda.Context(driver="cpu") as ctx:
        vector, matrix = (ctx.load(ptx_path(name)).kernels for name in ("vector", "matrix"))
        y, x = map(ctx.upload, np.random.default_rng(0).random((2, 16 * THREADS), np.float32))
        total = ctx.upload(np.float32(0))

        def finished(kernel: rawcuda.Kernel, *arguments: object, **geometry: object) -> None:
            kernel.launch(*arguments, **geometry)  # type: ignore[arg-type]
            ctx.synchronize()

        def axpy(count: int) -> Callable[[], None]:
            return partial(finished, vector["axpy"], y, x, 2, count, grid=count // 256, block=256)

        halves = ctx.upload(np.random.default_rng(0).random(SIDE**2).astype(np.float16))
        tensor_cores = ctx.compile(Path(__file__).with_name("tensor_cores.cu")).kernels

        def fp16_product(name: str) -> tuple[int, Callable[[], None]]:
            geometry = {"grid": (SIDE // 32, SIDE // 32), "block": 128}
            return SIDE**2 // 8, partial(finished, tensor_cores[name], y, halves, halves, SIDE, **geometry)

        tiles = (SIDE // 16, SIDE // 16)
        work: dict[str, tuple[int, Callable[[], None]]] = {
            "axpy, 2^20 threads": (THREADS, axpy(THREADS)),
            "axpy, 2^24 threads": (16 * THREADS, axpy(16 * THREADS)),
            "shared-memory sum, 2^20 threads": (
                THREADS,
                partial(finished, matrix["sum"], total, x, THREADS, grid=THREADS // 256, block=256),
            ),
            "tiled 512 x 512 product": (
                SIDE**2,
                partial(finished, matrix["multiply"], y, x, x, SIDE, grid=tiles, block=(16, 16)),
            ),
            "fp16 512 x 512 product with wmma": fp16_product("with_wmma"),
            "fp16 512 x 512 product with mma.sync": fp16_product("with_mma"),
        }
        seconds = interleaved({name: launch for name, (_, launch) in work.items()}, 3)
        peak = max(peak_bytes(launch) for _, launch in work.values())

    figures = {name: seconds[name] / count * 1e9 for name, (count, _) in work.items()}
    small, large, *_ = figures.values()
    targets = [Target("working memory in MiB", peak / 2**20, 1024)]
    targets += [Target(f"seconds for the {name}", seconds[name], 2) for name in work if "fp16" in name]
    notes = [f"16 times the threads take {16 * large / small:.1f} times as long"]
    notes += [f"{name} takes {value:.3f} s" for name, value in seconds.items()]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    peer = subprocess.run(
        [sys.executable, "-c", _SIMULATED_AXPY], env=environment, capture_output=True, text=True
    )
    if peer.returncode:
        notes.append(f"Numba's simulator was not measured: {peer.stderr.splitlines()[-1]}")
    else:
        figures["Numba's simulator, axpy, 2^14 threads"] = simulated = (
            float(peer.stdout) / SIMULATED_THREADS * 1e9
        )
        targets.append(
            Target("1,000 of our threads over one of the simulator's", 1000 * small / simulated, 1)
        )
    return Result("The CPU driver's time for each thread, median of 3", "ns", figures, targets, notes)
