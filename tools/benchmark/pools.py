"""The host's cost of allocating and freeing, and the memory that a pool reserves."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Callable
from typing import Any

import numpy as np

import rawcuda
from rawcuda import raw
from tools.benchmark.measure import Result, Target, interleaved

BATCH, ROUNDS = 200, 101
OURS, CUPY, PYTORCH = "rawcuda, a pool", "CuPy's pool", "PyTorch's allocator"


def run_repeated() -> Result:
    return _time("1 MiB", [1 << 18] * BATCH * (ROUNDS + 1))


def run_changing() -> Result:
    counts = random.Random(0).sample(range(1 << 14, 1 << 20), BATCH * (ROUNDS + 1))
    return _time("64 KiB to 4 MiB, in sizes that never repeat", counts)


def _time(title: str, counts: list[int]) -> Result:
    """Time making an array of `float32` and dropping it, once for each of the lengths in `counts`."""
    import cupy
    import torch

    with rawcuda.Context(driver="cuda") as ctx:
        pool, device, float32 = ctx.create_pool(), torch.device("cuda"), np.float32

        def ours(batch: list[int]) -> None:
            for count in batch:
                pool.alloc(count, float32)

        def cupys(batch: list[int]) -> None:
            for count in batch:
                cupy.empty(count, float32)

        def cupys_bytes(batch: list[int]) -> None:
            for count in batch:
                cupy.cuda.alloc(4 * count)

        def pytorchs(batch: list[int]) -> None:
            for count in batch:
                torch.empty(count, device=device)

        def in_batches(work: Callable[[list[int]], None]) -> Callable[[], None]:
            batches = iter([counts[start : start + BATCH] for start in range(0, len(counts), BATCH)])
            return lambda: work(next(batches))

        candidates = {OURS: ours, CUPY: cupys, f"{CUPY}, bare bytes": cupys_bytes, PYTORCH: pytorchs}
        seconds = interleaved(
            {name: in_batches(f) for name, f in candidates.items()}, ROUNDS, ctx.synchronize
        )
    return Result(
        f"Allocating and freeing {title}, median of {ROUNDS} batches of {BATCH}",
        "us",
        {name: value / BATCH * 1e6 for name, value in seconds.items()},
        [Target(f"ours over {peer}", seconds[OURS] / seconds[peer], 1) for peer in seconds if CUPY in peer],
    )


def run_reserved() -> Result:
    """Replay the same allocations on each allocator, and compare what it reserves with the peak in use."""
    import cupy
    import torch

    figures: dict[str, float] = {}
    targets = []
    for mix, events in [("a transformer", _transformer_events()), ("random sizes", _random_events())]:
        with rawcuda.Context(driver="cuda") as ctx:
            pool, their_pool = ctx.create_pool(), cupy.cuda.MemoryPool()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_reserved()
            peak = _replay(events, lambda nbytes, pool=pool: pool.alloc(nbytes, np.uint8))  # type: ignore[misc]
            _replay(events, their_pool.malloc)
            _replay(events, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
            high = ctypes.c_uint64()
            code = raw.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
            raw.load("cuda").cuMemPoolGetAttribute(pool.handle, code, ctypes.byref(high))
            reserved = {
                OURS: high.value,
                CUPY: their_pool.total_bytes(),
                PYTORCH: torch.cuda.max_memory_reserved() - before,
            }
            their_pool.free_all_blocks()
        figures |= {f"{mix} ({peak >> 20:,} MiB): {name}": value / peak for name, value in reserved.items()}
        targets.append(Target(f"ours on {mix}", reserved[OURS] / peak, 1.3))
    torch.cuda.empty_cache()
    return Result("The most memory reserved, over the peak in use", "x", figures, targets, shows_ratios=False)


# An event is a key and a size, which allocates, or a key and zero, which frees.
Events = list[tuple[int, int]]


def _replay(events: Events, allocate: Callable[[int], Any]) -> int:
    """Return the peak number of bytes in use."""
    live: dict[int, tuple[object, int]] = {}
    in_use = peak = 0
    for key, nbytes in events:
        if nbytes:
            live[key] = allocate(nbytes), nbytes
            peak = max(peak, in_use := in_use + nbytes)
        elif key in live:
            in_use -= live.pop(key)[1]
    return peak


def _transformer_events() -> Events:
    """Record what PyTorch allocates in training steps of a transformer, on batches of changing length."""
    import torch

    lengths = random.Random(0)
    torch.cuda.memory._record_memory_history(context=None)
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 6)
    for _ in range(40):
        model.zero_grad()
        model(torch.ones(8, lengths.randint(32, 1024), 768, device="cuda")).sum().backward()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    wanted = ("alloc", "free_requested")
    return [(e["addr"], e["size"] * (e["action"] == "alloc")) for e in trace if e["action"] in wanted]


def _random_events() -> Events:
    """Keep 200 blocks alive, of 1 KiB to 64 MiB, and replace one at random 20,000 times."""
    rng, events = random.Random(0), []
    for _ in range(20_000):
        key = rng.randrange(200)
        events += [(key, 0), (key, int(2 ** rng.uniform(10, 26)))]
    return events
