"""The formats of texels, which are the elements of textures and surfaces."""

from __future__ import annotations

from typing import NamedTuple

from rawcuda import raw
from rawcuda.core.types.choices import check_choice
from rawcuda.core.types.dtypes import dtype_name
from rawcuda.core.types.layout import Layout
from rawcuda.errors import ArgumentError

_FORMATS = {
    "uint8": raw.CU_AD_FORMAT_UNSIGNED_INT8,
    "uint16": raw.CU_AD_FORMAT_UNSIGNED_INT16,
    "uint32": raw.CU_AD_FORMAT_UNSIGNED_INT32,
    "int8": raw.CU_AD_FORMAT_SIGNED_INT8,
    "int16": raw.CU_AD_FORMAT_SIGNED_INT16,
    "int32": raw.CU_AD_FORMAT_SIGNED_INT32,
    "float16": raw.CU_AD_FORMAT_HALF,
    "float32": raw.CU_AD_FORMAT_FLOAT,
}


class Texels(NamedTuple):
    """An array that is seen as texels. With several channels, its last axis runs over those."""

    layout: Layout
    channels: int

    @classmethod
    def checked(cls, layout: Layout, channels: int | None) -> Texels:
        """Raise ArgumentError unless the texture unit has such texels, in that many dimensions."""
        channels = 1 if channels is None else channels
        if isinstance(channels, int) and channels == 3:
            raise ArgumentError("a texel has 1, 2 or 4 channels, and never 3; pad the last axis to 4")
        check_choice("channels", channels, (1, 2, 4))
        if dtype_name(layout.dtype) not in _FORMATS:
            raise ArgumentError(f"a texel's dtype is one of {', '.join(_FORMATS)}; got {layout}")
        if channels > 1 and layout.shape[-1:] != (channels,):
            raise ArgumentError(f"with channels={channels} the last axis must have that length, got {layout}")
        texels = cls(layout, int(channels))
        if not 1 <= len(texels.shape) <= 3:
            raise ArgumentError(
                f"textures and surfaces have 1 to 3 dimensions, and {layout} with channels={channels} "
                f"has {len(texels.shape)}"
            )
        if not layout.nbytes:
            raise ArgumentError(f"textures and surfaces have at least one texel, and {layout} has none")
        return texels

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of texels along each dimension, in NumPy's order, so that the width comes last."""
        return self.layout.shape[:-1] if self.channels > 1 else self.layout.shape

    @property
    def format(self) -> int:
        """The `CU_AD_FORMAT_*` of each channel."""
        return _FORMATS[dtype_name(self.layout.dtype)]

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * self.channels * self.layout.dtype.itemsize

    @property
    def has_packed_rows(self) -> bool:
        """Whether the texels of each row, and their channels, follow each other with no gaps."""
        first_row = (0,) * (len(self.shape) - 1)
        return self.layout.select(first_row)[1]._replace(order="C").is_contiguous
