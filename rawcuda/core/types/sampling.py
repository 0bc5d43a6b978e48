"""The options that say how a texture is sampled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rawcuda import raw
from rawcuda.core.types.choices import check_choice
from rawcuda.core.types.texels import Texels
from rawcuda.errors import ArgumentError

_FILTERS = {"nearest": raw.CU_TR_FILTER_MODE_POINT, "linear": raw.CU_TR_FILTER_MODE_LINEAR}
_ADDRESS_MODES = {
    "clamp": raw.CU_TR_ADDRESS_MODE_CLAMP,
    "border": raw.CU_TR_ADDRESS_MODE_BORDER,
    "wrap": raw.CU_TR_ADDRESS_MODE_WRAP,
    "mirror": raw.CU_TR_ADDRESS_MODE_MIRROR,
}


class Sampling(NamedTuple):
    """How a kernel's coordinates become values. These are the options of `ctx.texture`."""

    filter: str
    address: str | Sequence[str]
    normalized: bool
    as_float: bool

    def describe(self, texels: Texels) -> raw.CUDA_TEXTURE_DESC:
        """Return the options as the driver takes them. Raises ArgumentError for any that it would ignore."""
        dtype, dimensions = texels.layout.dtype, len(texels.shape)
        check_choice("filter", self.filter, _FILTERS)
        modes = self.address if isinstance(self.address, list | tuple) else [self.address] * dimensions
        if len(modes) != dimensions:
            raise ArgumentError(
                f"address is one mode, or one for each dimension; got {len(modes)} for {dimensions}"
            )
        for mode in modes:
            check_choice("address", mode, _ADDRESS_MODES)
            if mode in ("wrap", "mirror") and not self.normalized:
                raise ArgumentError(f"address={mode!r} needs normalized=True, and coordinates from 0 to 1")
        reads_integers = dtype.kind != "f" and not self.as_float
        if dtype.kind != "f" and dtype.itemsize == 4 and (self.as_float or self.filter == "linear"):
            raise ArgumentError(
                f"32-bit integers can be neither filtered nor read as floats, got {texels.layout}; "
                "convert it to float32"
            )
        if reads_integers and self.filter == "linear":
            raise ArgumentError(
                f"filter='linear' gives floats, so {texels.layout} needs as_float=True, "
                "which divides each texel by the dtype's largest value"
            )
        description = raw.CUDA_TEXTURE_DESC(filterMode=_FILTERS[self.filter])
        description.flags |= raw.CU_TRSF_READ_AS_INTEGER if reads_integers else 0
        description.flags |= raw.CU_TRSF_NORMALIZED_COORDINATES if self.normalized else 0
        # The hardware treats one dimension as two, with a single row. A border there would halve each value.
        description.addressMode[:] = [_ADDRESS_MODES[mode] for mode in (*modes[::-1], "clamp", "clamp")[:3]]
        return description
