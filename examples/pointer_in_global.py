"""Points the module global `__device__ float* population` at a pitched matrix, which a kernel updates."""

from pathlib import Path

import numpy as np

import rawcuda

with rawcuda.Context() as ctx:
    module = ctx.load(Path(__file__).parents[1] / "ptx" / "population.ptx")
    population = ctx.upload(np.zeros((1024, 20), np.float32), pitched=True)
    module.globals["population"].point_to(population)
    module.globals["sim::increment"].write(np.float32(3))

    pitch = population.pitch_elements
    del population  # The global keeps the buffer alive.

    step = module.kernels["step"].prepare(grid=16, block=64)
    for _ in range(100):
        step(1024, pitch)

    target = module.globals["population"].target()
    assert target is not None
    result = target.download()

np.testing.assert_array_equal(result, np.full((1024, 20), 300))
print(f"after 100 steps every element is {result[-1, -1]}")
