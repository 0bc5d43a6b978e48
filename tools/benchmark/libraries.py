"""What `rawcuda debug` adds to each launch of a program that uses PyTorch, Triton and CuPy."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import partial
from subprocess import PIPE, Popen

from tools.benchmark.measure import Result, interleaved

ROUNDS, BATCH = 9, 50
_MODES = {
    "plain": [],
    "debug mode": ["-m", "rawcuda", "debug"],
    "debug mode, --no-cupti": ["-m", "rawcuda", "debug", "--no-cupti"],
}


def run() -> Result:
    """Attaching to a library cannot be undone, so each mode is timed in a process of its own."""
    program = ["-m", "tools.benchmark.libraries"]
    pipes = {
        mode: Popen([sys.executable, *prefix, *program], stdin=PIPE, stdout=PIPE, text=True)
        for mode, prefix in _MODES.items()
    }
    for child in pipes.values():  # They start side by side, and are then timed one by one.
        assert child.stdout
        child.stdout.readline()
    timed = {mode: json.loads(child.communicate("\n")[0]) for mode, child in pipes.items()}
    figures = {f"{name}, {mode}": timed[mode][name] for name in timed["plain"] for mode in _MODES}
    return Result(f"A small launch, median of {ROUNDS} batches", "µs", figures, [], shows_ratios=False)


def _time_launches() -> None:
    import cupy
    import torch

    from tools.benchmark.checked_triton import softmax

    tensor, array = torch.zeros(128, device="cuda"), cupy.zeros(128, "f")
    kernel = cupy.RawKernel('extern "C" __global__ void add(float* x) { x[threadIdx.x] += 1; }', "add")
    launches = {
        "PyTorch's own kernel": tensor.sin_,
        "Triton": partial(softmax[(1,)], tensor, tensor, 128, 128),
        "CuPy's RawKernel": partial(kernel, (1,), (128,), (array,)),
    }

    def batch(launch: Callable[[], object]) -> None:
        for _ in range(BATCH):
            launch()
        torch.cuda.synchronize()

    for launch in launches.values():
        launch()
    input("ready\n")
    seconds = interleaved({name: partial(batch, launch) for name, launch in launches.items()}, ROUNDS)
    print(json.dumps({name: 1e6 * total / BATCH for name, total in seconds.items()}))


if __name__ == "__main__":
    _time_launches()
