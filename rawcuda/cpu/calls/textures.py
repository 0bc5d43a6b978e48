"""The functions that create and destroy CUDA arrays, texture objects and surface objects."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rawcuda import raw
from rawcuda.cpu.calls.allocations import allocate
from rawcuda.cpu.calls.devices import MAX_TEXELS, MAX_TEXTURE_PITCH, PITCH_MULTIPLE, TEXTURE_PITCH_MULTIPLE
from rawcuda.cpu.calls.table import Out, call, put
from rawcuda.cpu.context import Context
from rawcuda.cpu.memory import Region
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System
from rawcuda.cpu.texels import Surface, Texels, Texture

_DTYPES = {
    raw.CU_AD_FORMAT_UNSIGNED_INT8: "u1",
    raw.CU_AD_FORMAT_UNSIGNED_INT16: "u2",
    raw.CU_AD_FORMAT_UNSIGNED_INT32: "u4",
    raw.CU_AD_FORMAT_SIGNED_INT8: "i1",
    raw.CU_AD_FORMAT_SIGNED_INT16: "i2",
    raw.CU_AD_FORMAT_SIGNED_INT32: "i4",
    raw.CU_AD_FORMAT_HALF: "f2",
    raw.CU_AD_FORMAT_FLOAT: "f4",
}
_SUPPORTED_ARRAY_FLAGS = raw.CUDA_ARRAY3D_SURFACE_LDST | raw.CUDA_ARRAY3D_TEXTURE_GATHER

_handles = itertools.count(1)


@dataclass
class Array:
    """What a CUarray refers to."""

    context: Context
    region: Region
    texels: Texels
    is_for_surfaces: bool


@call()
def cuArray3DCreate(system: System, handle: Out, descriptor: Out) -> None:
    context = system.context()
    require(handle and descriptor)
    asked = descriptor[0]
    _require_supported(not asked.Flags & ~_SUPPORTED_ARRAY_FLAGS, "layered, cubemap or sparse arrays")
    is_for_surfaces = bool(asked.Flags & raw.CUDA_ARRAY3D_SURFACE_LDST)
    size = (asked.Width, asked.Height, asked.Depth)[: 3 if asked.Depth else 2 if asked.Height else 1]
    limits = f"{'SURFACE' if is_for_surfaces else 'TEXTURE'}{len(size)}D"
    texels = _checked_texels(0, size, asked.Format, asked.NumChannels, limits)
    region = allocate(system, context, texels.pitch * math.prod(size[1:]), "a CUDA array", "device")
    put(
        handle,
        system.register(Array(context, region, texels._replace(address=region.start), is_for_surfaces)),
    )


@call()
def cuArrayCreate(system: System, handle: Out, descriptor: Out) -> None:
    require(descriptor)
    asked = descriptor[0]
    in_3d = raw.CUDA_ARRAY3D_DESCRIPTOR(asked.Width, asked.Height, 0, asked.Format, asked.NumChannels)
    cuArray3DCreate(system, handle, [in_3d])


@call()
def cuArrayDestroy(system: System, handle: int) -> None:
    system.free(system.unregister(handle, Array).region)


@call()
def cuTexObjectCreate(system: System, handle: Out, source: Out, options: Out, view: Out) -> None:
    context = system.context()
    require(handle and source and options)
    asked = options[0]
    _require_supported(not view, "resource views")
    _require_supported(not any(asked.borderColor), "a border colour other than zero")
    _require_supported(not asked.flags & raw.CU_TRSF_SRGB, "sRGB textures")
    texture = Texture(
        _texels_of(system, source[0]),
        is_linear_memory=source[0].resType == raw.CU_RESOURCE_TYPE_LINEAR,
        address_modes=tuple(asked.addressMode),
        is_filtered=asked.filterMode == raw.CU_TR_FILTER_MODE_LINEAR,
        is_normalized=bool(asked.flags & raw.CU_TRSF_NORMALIZED_COORDINATES),
        reads_integers=bool(asked.flags & raw.CU_TRSF_READ_AS_INTEGER),
    )
    put(handle, _add(context, texture))


@call()
def cuSurfObjectCreate(system: System, handle: Out, source: Out) -> None:
    context = system.context()
    require(handle and source and source[0].resType == raw.CU_RESOURCE_TYPE_ARRAY, "a surface needs an array")
    array = system.find(source[0].res.array.hArray.value or 0, Array)
    require(array.is_for_surfaces, "the array was not created with CUDA_ARRAY3D_SURFACE_LDST")
    put(handle, _add(context, Surface(array.texels)))


@call()
def cuTexObjectDestroy(system: System, handle: int) -> None:
    _destroy(system, handle, Texture)


@call()
def cuSurfObjectDestroy(system: System, handle: int) -> None:
    _destroy(system, handle, Surface)


def _add(context: Context, target: Texture | Surface) -> int:
    """Return a handle for an object. Unlike a GPU's, these are never used again, so a stale one is caught."""
    context.texel_objects[handle := next(_handles)] = target
    return handle


def _destroy(system: System, handle: int, kind: type) -> None:
    objects = system.context().texel_objects
    require(
        isinstance(objects.get(handle), kind), f"{handle:#x} is not a live {kind.__name__.lower()} object"
    )
    del objects[handle]


def _texels_of(system: System, source: Any) -> Texels:
    """Check a CUDA_RESOURCE_DESC, and return the texels that it describes."""
    if source.resType == raw.CU_RESOURCE_TYPE_ARRAY:
        return system.find(source.res.array.hArray.value or 0, Array).texels
    if source.resType == raw.CU_RESOURCE_TYPE_LINEAR:
        memory = source.res.linear
        one = _checked_texels(0, (1,), memory.format, memory.numChannels, "TEXTURE1D_LINEAR")
        size = (memory.sizeInBytes // one.texel_bytes,)
        texels = _checked_texels(memory.devPtr, size, memory.format, memory.numChannels, "TEXTURE1D_LINEAR")
    elif source.resType == raw.CU_RESOURCE_TYPE_PITCH2D:
        memory = source.res.pitch2D
        texels = _checked_texels(
            memory.devPtr,
            (memory.width, memory.height),
            memory.format,
            memory.numChannels,
            "TEXTURE2D_LINEAR",
        )._replace(pitch=memory.pitchInBytes)
        require(
            texels.pitch in range(0, MAX_TEXTURE_PITCH + 1, TEXTURE_PITCH_MULTIPLE)
            and texels.pitch >= texels.row_bytes,
            f"the pitch must be a multiple of {TEXTURE_PITCH_MULTIPLE} that holds a row, got {texels.pitch}",
        )
    else:
        raise StatusError(raw.CUDA_ERROR_NOT_SUPPORTED, "the CPU driver does not support mipmapped arrays")
    require(
        texels.address and texels.address % PITCH_MULTIPLE == 0,
        f"the address must be a multiple of {PITCH_MULTIPLE}, got {texels.address:#x}",
    )
    return texels


def _checked_texels(address: int, size: tuple[int, ...], code: int, channels: int, limits: str) -> Texels:
    """Return texels in rows with no gaps. `limits` is a key of MAX_TEXELS."""
    _require_supported(code in _DTYPES, f"array format {code:#x}")
    require(channels in (1, 2, 4), f"a texel has 1, 2 or 4 channels, got {channels}")
    require(
        all(1 <= length <= limit for length, limit in zip(size, MAX_TEXELS[limits], strict=True)),
        f"the size {size} is not from 1 to {MAX_TEXELS[limits]}",
    )
    dtype = np.dtype(_DTYPES[code])
    return Texels(address, size, dtype, channels, size[0] * channels * dtype.itemsize)


def _require_supported(condition: object, feature: str) -> None:
    require(condition, f"the CPU driver does not support {feature}", raw.CUDA_ERROR_NOT_SUPPORTED)
