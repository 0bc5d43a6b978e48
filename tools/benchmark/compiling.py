"""A hit in the cache of `ctx.compile` beside one in CuPy's, and `rawcuda.measure` beside Triton's timer."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

import rawcuda
from tools.benchmark.measure import Result, Target, interleaved

WARM_ROUNDS, FRESH_ROUNDS = 201, 5

_SCALE = "__global__ void scale({0}* x, {0} a, int n) {{ if (threadIdx.x < n) x[threadIdx.x] *= a; }}"
# Each case is the source, its template instances, and the kernel to look up.
CASES: dict[str, tuple[str, list[str], str]] = {
    "plain": (f'extern "C" {_SCALE.format("float")}', [], "scale"),
    "template": (
        f"#include <cuda_fp16.h>\ntemplate <class T> {_SCALE.format('T')}",
        ["scale<__half>", "scale<float>"],
        "scale<__half>",
    ),
    "libcu++": (
        f'#include <cuda/std/complex>\nextern "C" {_SCALE.format("cuda::std::complex<float>")}',
        [],
        "scale",
    ),
}

# The context exists before the clock starts, and the imports that compiling needs come after.
_FRESH_PROCESS = """
import sys, time
library, source, name, *instances = sys.argv[1:]
if library == "rawcuda":
    import rawcuda
    ctx = rawcuda.Context()
    ctx.alloc(1, "f4")
    start = time.perf_counter()
    ctx.compile(source, instances=instances).kernels[name]
else:
    import cupy
    cupy.empty(1)
    start = time.perf_counter()
    cupy.RawModule(code=source, name_expressions=instances or None).get_function(name)
print(time.perf_counter() - start)
"""


@contextmanager
def _empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"RAWCUDA_CACHE": "", "XDG_CACHE_HOME": folder, "CUPY_CACHE_DIR": f"{folder}/cupy"}
        # Bytecode is cached, as it is in an installed package.
        with mock.patch.dict(os.environ, variables, PYTHONDONTWRITEBYTECODE=""):
            yield


def _compared(title: str, unit: str, figures: dict[str, float]) -> Result:
    worst = max(figures[f"rawcuda, {case}"] / figures[f"CuPy, {case}"] for case in CASES)
    return Result(title, unit, figures, [Target("the worst ratio to CuPy", worst, 1)], shows_ratios=False)


def run_warm_hit() -> Result:
    import cupy

    modules: list[object] = []

    def ours(source: str, instances: list[str], name: str) -> None:
        modules.append(ctx.compile(source, instances=instances).kernels[name])

    def cupys(source: str, instances: list[str], name: str) -> None:
        modules.append(cupy.RawModule(code=source, name_expressions=instances or None).get_function(name))

    def unload() -> None:
        # CuPy would otherwise return the module that it has loaded, without going to its cache on disk.
        cupy.clear_memo()
        modules.clear()
        ctx.synchronize()

    with _empty_caches(), rawcuda.Context() as ctx:
        candidates: dict[str, Callable[[], object]] = {
            f"{library}, {case}": partial(function, *arguments)
            for case, arguments in CASES.items()
            for library, function in [("CuPy", cupys), ("rawcuda", ours)]
        }
        seconds = interleaved(candidates, WARM_ROUNDS, unload)
    title = f"From source to a kernel through the disk cache, in a warm process, median of {WARM_ROUNDS}"
    return _compared(title, "us", {name: value * 1e6 for name, value in seconds.items()})


def _seconds_in_new_processes() -> dict[str, float]:
    return {
        f"{library}, {case}": float(
            subprocess.check_output([sys.executable, "-c", _FRESH_PROCESS, library, source, name, *instances])
        )
        for case, (source, instances, name) in CASES.items()
        for library in ("CuPy", "rawcuda")
    }


def run_fresh_hit() -> Result:
    import cupy  # noqa: F401 (Without CuPy, the benchmark is skipped.)

    with _empty_caches():
        # The first round fills the caches.
        _, *rounds = (_seconds_in_new_processes() for _ in range(FRESH_ROUNDS + 1))
    figures = {name: statistics.median(seconds[name] for seconds in rounds) * 1e3 for name in rounds[0]}
    title = f"From source to a kernel through the disk cache, in a new process, median of {FRESH_ROUNDS}"
    return _compared(title, "ms", figures)


def run_measure() -> Result:
    import torch
    from triton.testing import do_bench

    with _empty_caches(), rawcuda.Context() as ctx:
        scale = ctx.compile(CASES["plain"][0]).kernels["scale"].prepare(grid=1, block=32)
        small, large = torch.ones(32, device="cuda"), torch.ones(1 << 28, device="cuda")
        matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
        functions: dict[str, Callable[[], object]] = {
            "a kernel of 32 threads": partial(scale, ctx.zeros(32, np.float32), 1, 32),
            "add_ on 32 floats": partial(small.add_, 1),
            "add_ on 1 GiB": partial(large.add_, 1),
            "a product of 4096 x 4096 halves": partial(torch.mm, matrix, matrix),
        }
        figures = {}
        for name, function in functions.items():
            figures[f"{name}, do_bench"] = do_bench(function, return_mode="median") * 1e3
            figures[f"{name}, measure"] = rawcuda.measure(function).median_ms * 1e3
    difference = abs(figures["add_ on 1 GiB, measure"] / figures["add_ on 1 GiB, do_bench"] - 1)
    return Result(
        "The device's time for one call, median",
        "us",
        figures,
        [Target("the relative difference from do_bench on 1 GiB", difference, 0.05)],
        ["do_bench clears the L2 cache, and records two events, for each call."],
        shows_ratios=False,
    )
