"""The host's cost of growing a reservation, and of a batch of copies."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

import rawcuda
from rawcuda import raw
from tools.benchmark.measure import Result, Target, interleaved

LATCH = Path(__file__).parents[2] / "tests" / "kernels" / "timing.ptx"
ROUNDS, MAX_BUSY_SECONDS = 101, 3
ROW_BYTES = 2 << 20  # This is the granularity of mappings.
BLOCKS, BLOCK_BYTES = 256, 64 << 10


class _RawGrowth:
    """Grows a range of addresses with the four driver calls that a step needs, and with no checks."""

    def __init__(self, ctx: rawcuda.Context, nbytes: int) -> None:
        self._cu, self._nbytes, self._mapped = raw.load("cuda"), nbytes, 0
        location = raw.CUmemLocation(raw.CU_MEM_LOCATION_TYPE_DEVICE, ctx.device.handle)
        self._properties = raw.CUmemAllocationProp(type=raw.CU_MEM_ALLOCATION_TYPE_PINNED, location=location)
        self._grant = raw.CUmemAccessDesc(location, raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        self._cu.cuMemAddressReserve(address := raw.CUdeviceptr(), nbytes, 0, 0, 0)
        self._address = address.value

    def grow(self, nbytes: int) -> None:
        calls, end, handle = (
            self._cu.unchecked,
            self._address + self._mapped,
            raw.CUmemGenericAllocationHandle(),
        )
        failed = (
            calls.cuMemCreate(handle, nbytes, self._properties, 0)
            or calls.cuMemMap(end, nbytes, 0, handle, 0)
            or calls.cuMemSetAccess(end, nbytes, self._grant, 1)
            or calls.cuMemRelease(handle)
        )
        assert not failed
        self._mapped += nbytes

    def close(self) -> None:
        self._cu.cuMemUnmap(self._address, self._mapped)
        self._cu.cuMemAddressFree(self._address, self._nbytes)


def _steps(ctx: rawcuda.Context, step_rows: int, rounds: int, stack: ExitStack) -> tuple[float, float]:
    """Return the median seconds of a step of some rows: with raw calls, and with a reservation."""
    max_rows, step_bytes = step_rows * (rounds + 1), step_rows * ROW_BYTES
    theirs = stack.enter_context(closing(_RawGrowth(ctx, max_rows * ROW_BYTES)))
    ours = stack.enter_context(ctx.reserve((max_rows, ROW_BYTES), np.uint8))
    candidates = {"raw": lambda: theirs.grow(step_bytes), "ours": lambda: ours.resize(ours.rows + step_rows)}
    seconds = interleaved(candidates, rounds)
    return seconds["raw"], seconds["ours"]


def _first_step(ctx: rawcuda.Context, rows: int, rounds: int, stack: ExitStack) -> tuple[float, float]:
    """Do the same for a step from nothing, which a reservation splits so that it can shrink later."""
    nbytes = rows * ROW_BYTES
    theirs = [stack.enter_context(closing(_RawGrowth(ctx, nbytes))) for _ in range(rounds + 1)]
    ours = [stack.enter_context(ctx.reserve((rows, ROW_BYTES), np.uint8)) for _ in range(rounds + 1)]
    candidates = {"raw": lambda: theirs.pop().grow(nbytes), "ours": lambda: ours.pop().resize(rows)}
    seconds = interleaved(candidates, rounds)
    return seconds["raw"], seconds["ours"]


def run_growth() -> Result:
    with rawcuda.Context(driver="cuda") as ctx, ExitStack() as stack:
        pairs = {
            "2 MiB": _steps(ctx, 1, ROUNDS, stack),
            "32 MiB": _steps(ctx, 16, 31, stack),
            "the first 256 MiB": _first_step(ctx, 128, 15, stack),
        }
        # This kernel runs until the gate opens. If a step waits for it, only the timer can end that wait.
        gate = ctx.pinned(1, np.int32)
        gate[0] = 0
        ctx.load(LATCH).kernels["latch"].launch(gate.ctypes.data, grid=1, block=1)
        (timer := threading.Timer(MAX_BUSY_SECONDS, gate.fill, [1])).start()
        pairs["2 MiB under a running kernel"] = _steps(ctx, 1, ROUNDS, stack)
        waits, gate[0] = int(gate[0]), 1
        timer.cancel()
    figures = {
        f"{step}, {who}": value * 1e6
        for step, pair in pairs.items()
        for who, value in zip(("raw calls", "rawcuda"), pair, strict=True)
    }
    targets = [
        Target(f"ours over raw for {step}", ours / theirs, 1.2) for step, (theirs, ours) in pairs.items()
    ]
    targets.append(Target("the number of steps that waited for the kernel", waits, 0))
    return Result("One step of a growing reservation, median", "us", figures, targets, shows_ratios=False)


def run_batch() -> Result:
    with rawcuda.Context(driver="cuda") as ctx:
        import cupy
        import torch

        sources, targets = ([ctx.zeros(BLOCK_BYTES, np.uint8) for _ in range(BLOCKS)] for _ in range(2))
        tensors, arrays = (
            [[library.from_dlpack(buffer) for buffer in side] for side in (targets, sources)]
            for library in (torch, cupy)
        )
        pinned = list(ctx.pinned((BLOCKS, BLOCK_BYTES), np.uint8))
        on_host = [ctx.as_buffer(block) for block in pinned]

        def finished(work: Callable[[], object]) -> Callable[[], object]:
            return lambda: (work(), torch.cuda.synchronize())

        candidates: dict[str, Callable[[], object]] = {
            "rawcuda, copy_batch": lambda: ctx.copy_batch(targets, sources),
            "rawcuda, copy_batch of tensors": lambda: ctx.copy_batch(*tensors, stream="current"),
            "rawcuda, a loop": lambda: list(map(rawcuda.Buffer.copy_from, targets, sources)),
            "CuPy, a loop": lambda: list(map(cupy.copyto, *arrays)),
            "PyTorch, a loop": lambda: list(map(torch.Tensor.copy_, *tensors)),
            "rawcuda, copy_batch to pinned buffers": lambda: ctx.copy_batch(on_host, sources),
        }
        seconds = interleaved({name: finished(work) for name, work in candidates.items()}, 15)
    return Result(
        f"{BLOCKS} copies of {BLOCK_BYTES >> 10} KiB, until they are done",
        "us",
        {name: value * 1e6 for name, value in seconds.items()},
        [Target("ours over PyTorch's loop", seconds["rawcuda, copy_batch"] / seconds["PyTorch, a loop"], 1)],
    )
