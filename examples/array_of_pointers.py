"""Sums ragged rows as an `int**` and in flat form, and then sorts a table by reordering its row pointers."""

from pathlib import Path

import numpy as np

import rawcuda

random = np.random.default_rng(0)

with rawcuda.Context() as ctx:
    kernels = ctx.load(Path(__file__).parents[1] / "ptx" / "rows.ptx").kernels
    lengths = random.integers(0, 10, 200, np.int32)
    rows = [random.integers(0, 100, length, np.int32) for length in lengths]
    sums, flat_sums = ctx.alloc(200, np.int32), ctx.alloc(200, np.int32)

    kernels["sum_rows"].launch(sums, ctx.upload_tree(rows), ctx.upload(lengths), 200, grid=1, block=256)
    flat = ctx.upload_flat(rows)
    kernels["sum_flat_rows"].launch(flat_sums, flat.values, flat.offsets, 200, grid=1, block=256)
    assert sums.download().tolist() == flat_sums.download().tolist() == [row.sum() for row in rows]
    print("both forms give the same sums")

    table = random.integers(0, 20, (3000, 6), np.int32)
    pointers = ctx.upload_tree(list(table))
    kernels["sort_rows"].launch(pointers, 3000, grid=1, block=1024)
    ordered = np.array(pointers.download())  # This follows the pointers in their new order.

assert ordered[:, :3].tolist() == sorted(table[:, :3].tolist())
assert sorted(ordered.tolist()) == sorted(table.tolist())
print(f"sorted {len(ordered)} rows without moving one")
