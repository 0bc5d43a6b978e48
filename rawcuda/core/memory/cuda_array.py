"""CUDA arrays: memory in a layout of the driver's own, which kernels reach through textures and surfaces."""

from __future__ import annotations

from functools import partial

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.device_memory import retry_after_oom
from rawcuda.core.types.texels import Texels
from rawcuda.errors import ArgumentError


class CudaArray(Resource):
    """A `CUarray`. `kind` is "texture" or "surface", and only the second can be written by kernels."""

    def __init__(self, context: Resource, texels: Texels, kind: str) -> None:
        state, self.texels, self.noun = context.state, texels, kind
        check_limits(state, texels, kind)
        width, height, depth = (*reversed(texels.shape), 0, 0)[:3]
        flags = raw.CUDA_ARRAY3D_SURFACE_LDST if kind == "surface" else 0
        descriptor = raw.CUDA_ARRAY3D_DESCRIPTOR(width, height, depth, texels.format, texels.channels, flags)
        with context.activated() as cu:
            create = partial(cu.cuArray3DCreate, handle := raw.CUarray(), descriptor)
            retry_after_oom(state, texels.layout, create)
            self.handle = handle.value or 0
            destroy = partial(state.call, cu.cuArrayDestroy, self.handle)
            super().__init__(context, f"a {kind} ({texels.layout})", destroy, nbytes=texels.layout.nbytes)

    def describe(self) -> raw.CUDA_RESOURCE_DESC:
        """Return the description from which the driver makes a texture or surface object."""
        description = raw.CUDA_RESOURCE_DESC(raw.CU_RESOURCE_TYPE_ARRAY)
        description.res.array.hArray = self.handle
        return description


def check_limits(state: ContextState, texels: Texels, kind: str, *, is_linear: bool = False) -> None:
    """Raise ArgumentError if the device has no texture or surface that large.

    `is_linear` is for a texture over a buffer, which has limits of its own.
    """
    name = f"{kind}{len(texels.shape)}D{'_linear' * is_linear}"
    for side, length in zip(("width", "height", "depth"), reversed(texels.shape), strict=False):
        limit = state.device_attribute(getattr(raw, f"CU_DEVICE_ATTRIBUTE_MAXIMUM_{name}_{side}".upper()))
        if length > limit:
            raise ArgumentError(
                f"the {side} of a {len(texels.shape)}-dimensional {kind}{' over a buffer' * is_linear} is at "
                f"most {limit:,} on {state.device.name}, and that of {texels.layout} is {length:,}"
            )
