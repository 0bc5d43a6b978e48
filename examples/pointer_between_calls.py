"""A pointer that survives between calls, though all that is handed over is a double."""

from pathlib import Path

import numpy as np

import rawcuda

PTX = Path(__file__).parents[1] / "ptx" / "vector.ptx"


def upload_and_double(image: np.ndarray) -> float:
    with rawcuda.Context() as ctx:
        pixels = ctx.upload(image)
        ctx.load(PTX).kernels["scale"].launch(pixels, 2, image.size, grid=-(-image.size // 256), block=256)
        # `pixels.address` would be the same number, but the memory would go with this block.
        # `pixels.download()` would be the data at the pointer, which is not the pointer.
        return float(pixels.detach())


def carry_on(address: float) -> np.ndarray:
    """Knows nothing but the number. The shape and dtype come back with the buffer."""
    with rawcuda.Context() as ctx, ctx.lookup(address) as pixels:
        count = int(np.prod(pixels.shape))
        ctx.load(PTX).kernels["scale"].launch(pixels, 10, count, grid=-(-count // 256), block=256)
        return pixels.download()


image = np.arange(48 * 64, dtype=np.float32).reshape(48, 64)
address = upload_and_double(image)
print(f"the first function returned {address!r}")
result = carry_on(address)
np.testing.assert_array_equal(result, image * 20)
print(f"the second found a {result.shape} image there, whose last pixel is now {result[-1, -1]}")
