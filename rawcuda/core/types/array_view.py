"""Makes a NumPy array over a bare address."""

from __future__ import annotations

import numpy as np

from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout

# NumPy before 2.4 refuses a null address even for an empty array, so such an array gets this one.
_ADDRESS_OF_NOTHING = 256


class _ArrayOwner:
    """The object that NumPy keeps as an array's base."""

    def __init__(self, address: int, layout: Layout, read_only: bool, held: object) -> None:
        self._held = held
        typestr = f"|V{layout.dtype.itemsize}"
        self.__array_interface__ = {
            "version": 3,
            "data": (address or _ADDRESS_OF_NOTHING, read_only),
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": typestr,
            "descr": [("", typestr)],  # NumPy 2.1.0 crashes if a void type comes without this.
        }


def array_over(address: int, layout: Layout, read_only: bool, held: object) -> Array:
    """Return an array at an address, which keeps `held` alive. Making it does not read the memory."""
    return np.asarray(_ArrayOwner(address, layout, read_only, held)).view(layout.dtype)
