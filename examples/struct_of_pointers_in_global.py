"""Sets a `__constant__` struct of twenty pointers with one `write`, which keeps all twenty arrays alive."""

from pathlib import Path
from typing import Literal

import numpy as np

import rawcuda
from rawcuda.trees import Array, Pointer, Struct, layout


class Traits(Struct):
    columns: Array[Pointer[np.float32], Literal[20]]
    rows: np.int32


print(layout(Traits))
table = np.arange(20 * 1024, dtype=np.float32).reshape(20, 1024)

with rawcuda.Context() as ctx:
    module = ctx.load(Path(__file__).parents[1] / "ptx" / "population.ptx")
    module.globals["traits"].write(Traits(columns=list(table), rows=1024))
    sums = ctx.alloc(1024, np.float32)
    module.kernels["sum_traits"].launch(sums, grid=4, block=256)
    result = sums.download()

np.testing.assert_array_equal(result, table.sum(axis=0))
print(f"the first individual's traits sum to {result[0]}")
