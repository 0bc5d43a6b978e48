"""A kernel allocates memory and leaves the pointer in a global. The host reads and writes that memory."""

from pathlib import Path

import numpy as np

import rawcuda

with rawcuda.Context() as ctx:
    module = ctx.load(Path(__file__).parents[1] / "ptx" / "population.ptx")
    module.kernels["make_squares"].launch(6, grid=1, block=1)
    address = module.globals["squares"].read()  # This is the pointer, and not what it points to.

    ctx.write_heap(address, np.array([-1], np.int32))
    squares = ctx.read_heap(address, 6, np.int32)

assert squares.tolist() == [-1, 1, 4, 9, 16, 25]
print(f"the kernel's memory holds {squares.tolist()}")
