"""Runs planted bugs under each checker, and writes the table of docs/bugs-caught.md.

Run it as `python -m tools.bugs_caught`. It needs a GPU, PyTorch and compute-sanitizer. The bugs run in child
processes, since they may fault.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rawcuda

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/bugs-caught.md"
# Each column has the driver and the value of RAWCUDA_DEBUG that it runs with.
CHECKERS = {
    "GPU, debug": ("cuda", "leak_report=0"),
    "GPU, `all`": ("cuda", "all,leak_report=0"),
    "CPU driver": ("cpu", ""),
    "CPU driver, `all`": ("cpu", "all,leak_report=0"),
}
CAUGHT, MISSED, NOT_APPLICABLE = "yes", "**no**", "n/a"


class Program:
    """A context with the planted kernels, and two arrays of 64 zeros."""

    def __init__(self) -> None:
        self.ctx = rawcuda.Context()
        self._module = self.ctx.compile(Path(__file__).with_name("planted_bugs.cu"), ["-lineinfo"])
        self.x, self.y = (self.ctx.upload(np.zeros(64, np.int32)) for _ in range(2))

    def launch(self, name: str, *arguments: object, **options: Any) -> None:
        self._module.kernels[name].launch(*arguments, **{"grid": 1, "block": 1, **options})

    def use_after_free(self) -> None:
        address = self.x.address
        self.x.close()
        self.launch("store", address, 0)

    def overrun_pooled(self) -> None:
        pool = self.ctx.create_pool()
        first, second = pool.alloc(128, np.int32), pool.alloc(128, np.int32)
        self.launch("store", first, (second.address - first.address) // 4)

    def overrun_tensor(self) -> None:
        import torch

        first, _second = (torch.zeros(1000, dtype=torch.int32, device="cuda") for _ in range(2))
        self.launch("store", first, 1000, block=1000)

    def race_streams(self) -> None:
        first, second = self.ctx.create_stream(), self.ctx.create_stream()
        self.launch("store", self.x, 0, block=64, stream=first)
        self.launch("copy", self.y, self.x, block=64, stream=second)

    def reuse_pinned(self) -> None:
        batch = self.ctx.pinned(64, np.int32)
        for value in range(2):
            batch[:] = value
            self.x.write_async(batch)


class Bug(NamedTuple):
    """A planted bug, and the tool of compute-sanitizer that is meant for its kind."""

    run: Callable[[Program], None]
    tool: str = "memcheck"
    needs_gpu: bool = False


BUGS = {
    "One element past the end of a buffer": Bug(lambda p: p.launch("store", p.x, 64)),
    "A jump into another live buffer": Bug(
        lambda p: p.launch("store", p.x, (p.y.address - p.x.address) // 4)
    ),
    "An overrun into the next pooled buffer": Bug(Program.overrun_pooled),
    "An overrun into the next PyTorch tensor": Bug(Program.overrun_tensor, needs_gpu=True),
    "An overrun of a view, inside its buffer": Bug(lambda p: p.launch("store", p.x[:8], 8)),
    "A use after free": Bug(Program.use_after_free),
    "A misaligned address": Bug(lambda p: p.launch("store", p.x.address + 2, 0)),
    "An overrun into the next shared array": Bug(lambda p: p.launch("past_shared", p.x, 8)),
    "An overrun of a local array": Bug(lambda p: p.launch("past_local", p.x, 9)),
    "An overrun of a constant array": Bug(lambda p: p.launch("past_constant", p.x, 8)),
    "An overrun of a block from `malloc`": Bug(lambda p: p.launch("misuse_heap", p.x, False)),
    "A use of such a block after `free`": Bug(lambda p: p.launch("misuse_heap", p.x, True)),
    "A missing `__syncthreads`": Bug(
        lambda p: p.launch("reverse_without_barrier", p.x, block=64), "racecheck"
    ),
    "A missing `__syncwarp`": Bug(lambda p: p.launch("shift_without_syncwarp", p.x, block=32), "racecheck"),
    "A race between blocks": Bug(lambda p: p.launch("count_without_atomics", p.x, grid=2), "racecheck"),
    "A missing `__threadfence`": Bug(
        lambda p: p.launch("publish_without_fence", p.x, p.y, grid=2), "racecheck"
    ),
    "A barrier that some threads skip": Bug(
        lambda p: p.launch("uneven_barriers", p.x, 80, block=64), "synccheck"
    ),
    "A shuffle by a lane outside its mask": Bug(
        lambda p: p.launch("shuffle_outside_mask", p.x, block=32), "synccheck"
    ),
    "A missing wait between two streams": Bug(Program.race_streams, "racecheck"),
    "A pinned array changed during its copy": Bug(Program.reuse_pinned, "racecheck"),
    "Uninitialised global memory": Bug(
        lambda p: p.launch("copy", p.x, p.ctx.alloc(1, np.int32)), "initcheck"
    ),
    "Uninitialised shared memory": Bug(lambda p: p.launch("read_fresh_shared", p.x, block=32), "initcheck"),
}


def run_bugs(names: list[str]) -> None:
    """Run some bugs, and print a line for each. Stop after one that leaves the driver unusable."""
    rawcuda.shared_context()  # This keeps the driver's context up between the bugs.
    for name in names:
        try:
            program = Program()
        except rawcuda.CudaError:
            return
        try:
            BUGS[name].run(program)
            program.ctx.synchronize()
        except rawcuda.CudaError as error:
            print(f"> {CAUGHT}\n  {error}", flush=True)
        else:
            print(f"> {MISSED}", flush=True)


def in_child(names: list[str], driver: str, debug: str, *launcher: str) -> tuple[list[str], str]:
    """Call `run_bugs` in a new process. Return the verdicts of those that it ran, and all that it printed."""
    command = [*launcher, sys.executable, "-m", "tools.bugs_caught", *names]
    variables = os.environ | {"RAWCUDA_DRIVER": driver, "RAWCUDA_DEBUG": debug}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
    if not (verdicts := re.findall(r"(?m)^> (.*)", done.stdout)):
        raise RuntimeError(f"{names[0]!r} could not be run:\n{done.stdout}{done.stderr}")
    return verdicts, done.stdout


def column(driver: str, debug: str) -> dict[str, str]:
    """Return the verdict of one of rawcuda's checkers on each bug that it can run."""
    names, verdicts = (
        [name for name, bug in BUGS.items() if driver == "cuda" or not bug.needs_gpu],
        list[str](),
    )
    while len(verdicts) < len(names):
        verdicts += in_child(names[len(verdicts) :], driver, debug)[0]
    return dict(zip(names, verdicts, strict=True))


def under_sanitizer(name: str) -> str:
    tool = BUGS[name].tool
    # Failed driver calls are not counted, so that only the tool's own findings are.
    _, printed = in_child([name], "cuda", "", "compute-sanitizer", f"--tool={tool}", "--report-api-errors=no")
    [count] = re.findall(r"SUMMARY: (\d+)", printed)
    return f"{CAUGHT if int(count) else MISSED} ({tool})"


def table() -> str:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        columns = [pool.submit(column, *settings) for settings in CHECKERS.values()]
        rows = [
            [name, *(future.result().get(name, NOT_APPLICABLE) for future in columns), sanitized]
            for name, sanitized in zip(BUGS, pool.map(under_sanitizer, BUGS), strict=True)
        ]
    header = ["Bug", *CHECKERS, "compute-sanitizer"]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    [release] = re.findall(r"Version ([\d.]+)", subprocess.getoutput("compute-sanitizer --version"))
    device = rawcuda.Device(driver="cuda").name
    return "\n".join([*lines, "", f"This run was on an {device}, with compute-sanitizer {release}.", ""])


if __name__ == "__main__":
    if sys.argv[1:]:
        run_bugs(sys.argv[1:])
    else:
        print(text := table())
        old_table = r"(?s)\| Bug \|.*?\nThis run was on .*?\.\n"
        PAGE.write_text(re.sub(old_table, lambda _: text, PAGE.read_text(), count=1))
