"""The resident matrix across processes: one uploads it and dies, and each later one finds it there."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import rawcuda

N, NAME = 512, "example: the fixed matrix"


def matrix_from(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random((N, N), np.float32)


def set_up(ctx: rawcuda.Context) -> None:
    rawcuda.Keeper(ctx).put(NAME, matrix_from(0), replace=True)
    os._exit(0)  # as abrupt as a crash


def sum_of_product(ctx: rawcuda.Context, matrix: np.ndarray) -> float:
    fixed = rawcuda.Keeper(ctx).get(NAME, read_only=True)
    kernels = ctx.load(Path(__file__).parents[1] / "ptx" / "matrix.ptx").kernels
    product, total = ctx.alloc((N, N), np.float32), ctx.upload(np.float32(0))
    kernels["multiply"].launch(product, fixed, ctx.upload(matrix), N, grid=(N // 16, N // 16), block=(16, 16))
    kernels["sum"].launch(total, product, N * N, grid=N * N // 256, block=256)
    print(f"process {os.getpid()} found the matrix at {fixed.address:#x}")
    return float(total.download())


with rawcuda.Context() as ctx:
    match sys.argv[1:]:
        case ["set-up"]:
            set_up(ctx)
        case [seed]:
            total = sum_of_product(ctx, matrix := matrix_from(int(seed)))
            np.testing.assert_allclose(total, (matrix_from(0).astype(float) @ matrix).sum(), rtol=1e-4)
            print(f"the product sums to {total:.4g}")
        case _:
            for step in ("set-up", "1", "2"):
                subprocess.run([sys.executable, __file__, step], check=True)
            rawcuda.Keeper(ctx).drop(NAME)
