"""What it costs to get a kept entry, to load and attach a model, and to keep many entries."""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import rawcuda
from rawcuda.core.extension import virtual
from tools.benchmark.measure import Result, Target, interleaved

ROUNDS, ENTRIES = 11, 1000
LOAD_ROUNDS, LOAD_BYTES = 3, 4 << 30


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


def run_attach() -> Result:
    import torch

    with rawcuda.Context(driver="cuda") as ctx, _own_keeper(ctx) as keeper:
        tensors, made = _model(ENTRIES, 1 << 30), list[Any]()
        keeper.put("model", tensors)

        def get(use: Callable[[Any], object]) -> None:
            model = keeper.get("model", read_only=True)
            made.extend([model, use(model)])

        def state_dict(model: Any) -> dict[str, Any]:
            return {name: torch.from_dlpack(buffer) for name, buffer in model.items()}

        def close() -> None:
            """Unmap the entry, so that each get maps it anew."""
            made.pop()
            made.pop().close()

        get(state_dict)
        if not all(torch.equal(made[1][name], tensors[name]) for name in tensors):
            raise SystemExit("the model came back changed")
        close()
        candidates = {
            "keeper.get": lambda: get(lambda _: None),
            "and one buffer": lambda: get(lambda model: model["layers.0.weight"]),
            "and a state_dict": lambda: get(state_dict),
        }
        figures = {name: seconds * 1e3 for name, seconds in interleaved(candidates, ROUNDS, close).items()}
        data_bytes = sum(tensor.nbytes for tensor in tensors.values())
        excess_bytes = keeper._connection.describe("model")["mapped_bytes"] - data_bytes
        allowed_bytes = data_bytes / 100 + virtual.granularity(ctx.device, shareable=True)
        targets = [
            Target("attaching it and one buffer, in ms,", figures["and one buffer"], 5),
            Target("attaching it as a state_dict, in ms,", figures["and a state_dict"], 50),
            Target("the memory beyond its data, in MiB,", excess_bytes / 2**20, allowed_bytes / 2**20),
        ]
        title = f"Attaching a model of {ENTRIES:,} tensors and 1 GiB, median of {ROUNDS}"
        return Result(title, "ms", figures, targets)


def run_load() -> Result:
    import torch
    from safetensors.torch import load_file, save_file

    with (
        rawcuda.Context(driver="cuda") as ctx,
        _own_keeper(ctx) as keeper,
        tempfile.TemporaryDirectory() as folder,
    ):
        tensors, path = _model(300, LOAD_BYTES), Path(folder, "model.safetensors")
        save_file(tensors, path)
        nbytes = sum(tensor.nbytes for tensor in tensors.values())

        def rate(work: Callable[[], object]) -> float:
            start = time.perf_counter()
            work()
            return nbytes / (time.perf_counter() - start) / 1e9

        def load_with_library() -> None:
            load_file(path, device="cuda")
            torch.cuda.synchronize()

        # In a process's first load, PyTorch has yet to fill its allocator, and rawcuda to pin its chunks.
        their_first, first = rate(load_with_library), rate(lambda: keeper.load("model", path))
        offload, back = rate(lambda: keeper.offload("model")), rate(lambda: keeper.get("model").close())
        with keeper.get("model") as model:
            if not all(torch.equal(torch.from_dlpack(model[name]), tensors[name]) for name in tensors):
                raise SystemExit("the model came back changed")
        pinned, target = ctx.pinned(nbytes // 16, np.uint8), ctx.alloc((16, nbytes // 16), np.uint8)

        def copy_pinned() -> None:
            for row in range(len(target)):
                target[row].write(pinned)

        def forget() -> None:
            for name in keeper.names():
                keeper.drop(name)

        forget()
        candidates = {
            "safetensors load_file": load_with_library,
            "keeper.load": lambda: keeper.load("model", path),
            "from pinned memory": copy_pinned,
        }
        figures = {name: nbytes / s / 1e9 for name, s in interleaved(candidates, LOAD_ROUNDS, forget).items()}
        figures |= {"a process's first load_file": their_first, "a process's first keeper.load": first}
        theirs = figures["safetensors load_file"]
        targets = [
            Target("keeper.load's time over the library's", theirs / figures["keeper.load"], 0.2),
            Target("the same for a process's first load", their_first / first, 0.2),
        ]
        notes = [f"offload moved {offload:.1f} GB/s, and the next get {back:.1f} GB/s, in one run each"]
        title = f"Loading {LOAD_BYTES >> 30} GiB of safetensors from the page cache, median of {LOAD_ROUNDS}"
        return Result(title, "GB/s", figures, targets, notes)


def _model(count: int, nbytes: int) -> dict[str, Any]:
    """Return bfloat16 tensors of about this size in all. As in a transformer, every third is a vector."""
    import torch

    rows = nbytes // (count * 2 // 3) // (2 * 1000)
    shapes = [(1000,) if number % 3 == 2 else (rows, 1000) for number in range(count)]
    return {
        f"layers.{number}.weight": torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for number, shape in enumerate(shapes)
    }


def run_daemon() -> Result:
    with rawcuda.Context(driver="auto") as ctx, _own_keeper(ctx) as keeper:
        processes = keeper._connection.process, keeper._connection.standby_process

        def resident() -> float:
            statuses = "".join(Path(f"/proc/{process}/status").read_text() for process in processes)
            return sum(map(int, re.findall(r"VmRSS:\s*(\d+)", statuses))) * 1024 / 1e6

        figures = {"empty": resident()}
        for number in range(ENTRIES):
            keeper.put(f"entry {number}", np.zeros((100, 100), np.float32))
        keeper.names()
        figures[f"{ENTRIES:,} entries"] = full = resident()
        return Result(
            "Resident memory of the daemon and its standby", "MB", figures, [Target("that, in MB,", full, 50)]
        )


@contextmanager
def _own_keeper(ctx: rawcuda.Context) -> Iterator[rawcuda.Keeper]:
    with tempfile.TemporaryDirectory() as folder:
        keeper = rawcuda.Keeper(ctx, path=Path(folder, "keeper"))
        try:
            yield keeper
        finally:
            keeper._connection.ask("stop", force=True)
