"""Copies of ordinary NumPy arrays. Each upload is timed until the data is on the device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

import rawcuda
from rawcuda import raw
from rawcuda.cli.npy import shown_size
from tools.benchmark.measure import Result, Target, interleaved

LARGE, ROUNDS = 1 << 30, 5
SIZES = [4, 256, *(4**power for power in range(6, 11)), 2 << 20, *(4**power for power in range(11, 17))]
OURS, PINNED = "rawcuda", "pinned memory, into existing memory (the limit)"


def run_upload() -> Result:
    with rawcuda.Context(driver="cuda") as ctx, ctx.activate():
        array, cu = _random(LARGE), raw.load("cuda")
        target, pinned = ctx.upload(array), ctx.pinned(LARGE, np.uint8)
        if not np.array_equal(target.download(), array):
            raise SystemExit("the array came back changed")
        candidates: dict[str, Callable[[], object]] = {
            OURS: lambda: ctx.upload(array),
            "the driver, into existing memory": lambda: (
                cu.cuMemcpyHtoD(target.address, array.ctypes.data, LARGE),
                cu.cuCtxSynchronize(),
            ),
        }
        with contextlib.suppress(ModuleNotFoundError):
            import cupy

            theirs = cupy.asarray(array)
            candidates["CuPy, asarray"] = lambda: (cupy.asarray(array), cu.cuCtxSynchronize())
            candidates["CuPy, set"] = lambda: (theirs.set(array), cu.cuCtxSynchronize())
        with contextlib.suppress(ModuleNotFoundError):
            import torch

            candidates["PyTorch"] = lambda: (torch.from_numpy(array).cuda(), cu.cuCtxSynchronize())
        return _rates("Upload of 1 GiB", candidates | {PINNED: lambda: target.write(pinned)})


def run_download() -> Result:
    with rawcuda.Context(driver="cuda") as ctx, ctx.activate():
        source, pinned, cu = ctx.upload(_random(LARGE)), ctx.pinned(LARGE, np.uint8), raw.load("cuda")

        def by_the_driver() -> Any:
            array = np.empty(LARGE, np.uint8)
            cu.cuMemcpyDtoH(array.ctypes.data, source.address, LARGE)
            return array

        candidates: dict[str, Callable[[], object]] = {OURS: source.download, "the driver": by_the_driver}
        with contextlib.suppress(ModuleNotFoundError):
            import cupy

            candidates["CuPy"] = cupy.from_dlpack(source).get
        with contextlib.suppress(ModuleNotFoundError):
            import torch

            candidates["PyTorch"] = torch.from_dlpack(source).cpu
        return _rates(
            "Download of 1 GiB into a new array", candidates | {PINNED: lambda: source.download(pinned)}
        )


def run_sweep() -> Result:
    with rawcuda.Context(driver="cuda") as ctx:
        import cupy

        wait, everything, notes = cupy.cuda.Stream.null.synchronize, _random(SIZES[-1]), []
        figures: dict[str, float] = {}
        for size in SIZES:
            array = everything[:size]
            ours, theirs = ctx.upload(array), cupy.asarray(array)
            pairs: dict[str, tuple[Callable[[], object], ...]] = {
                "upload": (lambda a=array: ctx.upload(a), lambda a=array: (cupy.asarray(a), wait())),  # type: ignore[misc]
                "write": (lambda a=array, b=ours: b.write(a), lambda a=array, b=theirs: (b.set(a), wait())),  # type: ignore[misc]
                "download": (ours.download, theirs.get),
            }
            shown = []
            for way, pair in pairs.items():
                seconds = _timed(
                    dict(zip((OURS, "CuPy"), pair, strict=True)), min(max((64 << 20) // size, 3), 501)
                )
                figures[f"{way}, {shown_size(size)}"] = seconds[OURS] / seconds["CuPy"]
                shown.append(f"{way} {seconds[OURS] * 1e6:,.1f} against {seconds['CuPy'] * 1e6:,.1f}")
            notes.append(f"{shown_size(size)}, in us: {', '.join(shown)}")
        cupy.get_default_memory_pool().free_all_blocks()
    worst = max(figures, key=figures.__getitem__)
    target = Target(f"the worst of those ({worst})", figures[worst], 1.1)
    return Result(
        "Our time over CuPy's: asarray, set and get", "", figures, [target], notes, shows_ratios=False
    )


def _random(nbytes: int) -> Any:
    return np.resize(np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8), nbytes)


def _timed(candidates: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """What each makes is dropped once the clock has stopped."""
    made: list[object] = []
    keeping = {name: lambda make=make: made.append(make()) for name, make in candidates.items()}
    return interleaved(keeping, rounds, made.clear)


def _rates(title: str, candidates: dict[str, Callable[[], object]]) -> Result:
    rates = {name: LARGE / seconds / 1e9 for name, seconds in _timed(candidates, ROUNDS).items()}
    best = max((name for name in rates if name not in (OURS, PINNED)), key=rates.__getitem__)
    target = Target(f"4 times the fastest peer ({best}) over ours", 4 * rates[best] / rates[OURS], 1)
    return Result(f"{title}, median of {ROUNDS}", "GB/s", rates, [target])
