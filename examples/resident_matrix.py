"""Keeps one matrix on the device between calls. Each call uploads another, and sums their product."""

from pathlib import Path

import numpy as np

import rawcuda

N = 512


def set_up(fixed: np.ndarray) -> None:
    ctx = rawcuda.shared_context()
    ctx.resident["fixed"] = ctx.upload(fixed)
    ctx.resident["product"] = ctx.alloc((N, N), np.float32)
    ctx.resident["kernels"] = ctx.load(Path(__file__).parents[1] / "ptx" / "matrix.ptx")


def sum_of_product(matrix: np.ndarray) -> float:
    """Return the sum of `fixed @ matrix`. Everything but `matrix` is already on the device."""
    ctx = rawcuda.shared_context()
    kernels, product = ctx.resident["kernels"].kernels, ctx.resident["product"]
    total = ctx.upload(np.float32(0))
    tiles = (N // 16, N // 16)
    kernels["multiply"].launch(
        product, ctx.resident["fixed"], ctx.upload(matrix), N, grid=tiles, block=(16, 16)
    )
    kernels["sum"].launch(total, product, N * N, grid=N * N // 256, block=256)
    return float(total.download())


random = np.random.default_rng(0)
fixed = random.random((N, N), np.float32)
set_up(fixed)
for _ in range(2):
    matrix = random.random((N, N), np.float32)
    total = sum_of_product(matrix)
    np.testing.assert_allclose(total, (fixed.astype(float) @ matrix).sum(), rtol=1e-4)
    print(f"the product sums to {total:.4g}")
