"""What the handles of CUDA arrays, textures and surfaces refer to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Texels(NamedTuple):
    """Where some texels lie in the simulated address space. A CUDA array is laid out in plain rows too."""

    address: int
    size: tuple[int, ...]  # This has the width first, and one length for each dimension.
    dtype: np.dtype[Any]
    channels: int
    pitch: int

    @property
    def texel_bytes(self) -> int:
        return self.channels * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.size[0] * self.texel_bytes

    @property
    def extent(self) -> tuple[int, ...]:
        """The width, height and depth, with 1 for a dimension that is missing."""
        return (*self.size, 1, 1)[:3]

    def address_of(self, x_bytes: Any, y: Any = 0, z: Any = 0) -> Any:
        """Return the address of a byte in a row. The arguments are integers, or arrays of them."""
        return self.address + (z * self.extent[1] + y) * self.pitch + x_bytes


@dataclass(eq=False)
class Surface:
    """What a CUsurfObject refers to."""

    texels: Texels


@dataclass(eq=False)
class Texture:
    """What a CUtexObject refers to. The fields after `texels` come from its CUDA_TEXTURE_DESC."""

    texels: Texels
    is_linear_memory: bool  # It is read by index, and the other options but `reads_integers` do not apply.
    address_modes: tuple[int, ...]
    is_filtered: bool
    is_normalized: bool
    reads_integers: bool
