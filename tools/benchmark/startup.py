"""What `import rawcuda` adds to NumPy's own import, and how fast PTX is described."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile

from rawcuda import ptx
from rawcuda.shipped import ptx_path
from tools.benchmark.measure import Result, Target, interleaved

ROUNDS = 15
_TIMED_IMPORTS = """
from time import perf_counter
start = perf_counter()
import numpy
middle = perf_counter()
import rawcuda
print(middle - start, perf_counter() - middle)
"""


def run_import() -> Result:
    with tempfile.TemporaryDirectory() as cache:
        # Bytecode is cached, as it is in an installed package. The first process fills the cache.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", _TIMED_IMPORTS]
        runs = [subprocess.check_output(command, env=environment).split() for _ in range(ROUNDS + 1)][1:]
    numpy, ours = (statistics.median(float(times[index]) for times in runs) * 1e3 for index in (0, 1))
    return Result(
        f"Import, median of {ROUNDS} new processes",
        "ms",
        {"numpy": numpy, "rawcuda, after numpy": ours},
        [Target("milliseconds added", ours, 40)],
    )


def repeated_kernels(name: str, nbytes: int) -> str:
    head, mark, kernels = ptx_path(name).read_text().partition(".visible .entry")
    copies = range(-(-nbytes // len(kernels)))
    return head + "".join((mark + kernels).replace("_Z", f"copy{index}_") for index in copies)


def run_parse() -> Result:
    def describe(text: str) -> object:
        return [kernel.parameters for kernel in ptx.parse(text).kernels.values()]

    larger, tiny = (repeated_kernels(name, 10_000_000) for name in ("matrix", "vector"))
    seconds = interleaved(
        {"3 kB kernels": lambda: describe(larger), "0.8 kB kernels": lambda: describe(tiny)}, 5
    )
    title = "Parse 10 MB of PTX and lay out every kernel's parameters, median of 5"
    return Result(title, "s", seconds, [Target("seconds, the slower", max(seconds.values()), 1)])
