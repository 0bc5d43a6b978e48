"""Keeps device memory alive between two functions that pass each other only its address, as a double."""

from pathlib import Path

import numpy as np

import rawcuda

PTX = Path(__file__).parents[1] / "ptx" / "vector.ptx"


def upload_and_double(image: np.ndarray) -> float:
    with rawcuda.Context() as ctx:
        pixels = ctx.upload(image)
        ctx.load(PTX).kernels["scale"].launch(pixels, 2, image.size, elements=image.size)
        # `pixels.address` is the same number, but the memory would then be freed at the end of this block.
        return float(pixels.detach())


def carry_on(address: float) -> np.ndarray:
    """Scale the image at this address. `lookup` restores its shape and dtype."""
    with rawcuda.Context() as ctx, ctx.lookup(address) as pixels:
        ctx.load(PTX).kernels["scale"].launch(pixels, 10, pixels.size, elements=pixels.size)
        return pixels.download()


image = np.arange(48 * 64, dtype=np.float32).reshape(48, 64)
address = upload_and_double(image)
print(f"the first function returned {address!r}")
result = carry_on(address)
np.testing.assert_array_equal(result, image * 20)
print(f"the second found a {result.shape} image there, whose last pixel is now {result[-1, -1]}")
