"""The host's cost of allocating and freeing."""

from __future__ import annotations

import itertools

import numpy as np

import rawcuda
from tools.benchmark.measure import Result, Target, interleaved

NBYTES, BATCH, ROUNDS = 1 << 20, 200, 101
OURS, CORE = "rawcuda, a pool", "cuda.core"


def run() -> Result:
    with rawcuda.Context(driver="cuda") as ctx:
        import cupy
        from cuda.core import Device

        device, pool, sizes = Device(), ctx.create_pool(), itertools.count(NBYTES)
        device.set_current()
        stream, resource, uint8 = device.create_stream(), device.memory_resource, np.uint8

        def pooled() -> None:
            for _ in range(BATCH):
                pool.alloc(NBYTES, uint8).close()

        def core() -> None:
            for _ in range(BATCH):
                resource.allocate(NBYTES, stream=stream).close(stream)

        def cupys() -> None:
            for _ in range(BATCH):
                cupy.cuda.alloc(NBYTES)

        def never_alike() -> None:
            for nbytes in itertools.islice(sizes, BATCH):
                other_pool.alloc(nbytes, uint8).close()

        other_pool = ctx.create_pool()
        candidates = {
            OURS: pooled,
            CORE: core,
            "CuPy's pool": cupys,
            "rawcuda, a pool, a new size each time": never_alike,
        }
        seconds = interleaved(candidates, ROUNDS, ctx.synchronize)
    return Result(
        f"Allocating and freeing 1 MiB, median of {ROUNDS} batches of {BATCH}",
        "us",
        {name: value / BATCH * 1e6 for name, value in seconds.items()},
        [Target("ours over cuda.core's", seconds[OURS] / seconds[CORE], 1)],
    )
