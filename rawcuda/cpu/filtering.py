"""The arithmetic of the texture unit: which texels a coordinate selects, and how they are blended.

CUDA documents only that the weights have eight fractional bits. The rest was worked out from results of an
H100, and `tools.record.textures` holds it to them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rawcuda import raw
from rawcuda.cpu.memory import Lanes
from rawcuda.cpu.texels import Texture

# This reads the texels at some x, y and z, which are in range. Its result has a row for each channel.
Fetch: TypeAlias = Callable[[list[Lanes]], Lanes]

_WEIGHT_BITS = 8
_ONE = 1 << _WEIGHT_BITS
# The blender keeps this many bits below the last place of the largest texel that it adds.
_GUARD_BITS = 4
# Every coordinate beyond this is as far outside the texture as any other.
_MAX_COORDINATE = 2.0**24
_WRAP, _CLAMP, _MIRROR, _BORDER = (raw.CUaddress_mode(mode) for mode in range(4))


def fetch_by_index(texture: Texture, fetch: Fetch, indices: Lanes) -> Lanes:
    """Return what tex1Dfetch gives, which is zero outside the texture."""
    is_inside = (indices >= 0) & (indices < texture.texels.size[0])
    return _promoted(texture, np.where(is_inside, fetch([indices * is_inside]), 0))


def sample(texture: Texture, fetch: Fetch, coordinates: list[Lanes]) -> Lanes:
    """Return what a kernel gets for two or three coordinates: a row of 32-bit values for each channel."""
    positions = _positions(texture, coordinates)
    if not texture.is_filtered:
        return _promoted(texture, _texel(texture, fetch, [np.floor(x).astype(np.int64) for x in positions]))
    for axis, length in enumerate(texture.texels.extent[: len(positions)]):
        if _address_mode(texture, axis) == _CLAMP:
            positions[axis] = positions[axis].clip(0.5, length - 0.5)
    texels, fractions = _footprint(texture, fetch, positions)
    weights = _weights(*fractions)[:, :, None]
    texels = texels.reshape(len(weights), 4, *texels.shape[1:])
    if texels.dtype.kind == "f":
        # A texel has no effect, even if it is a NaN, when the position lies exactly on its neighbour.
        is_unused = (_corners(len(fractions))[:, :, None] > np.array(fractions)).any(axis=1)
        used = np.where(is_unused.reshape(weights.shape), texels.dtype.type(-0.0), texels)
        return _blend_floats(used, weights)
    total = (texels * weights).sum(axis=(0, 1))
    if texture.reads_integers or texels.itemsize == 4:
        return _promoted(texture, ((total + _ONE // 2) >> _WEIGHT_BITS).astype(texels.dtype))
    # Integers are widened to 16 bits, and the blend is rounded to that many.
    wide = np.dtype(f"{texels.dtype.kind}2")
    scaled = np.floor(total / _ONE * np.iinfo(wide).max / np.iinfo(texels.dtype).max + 0.5)
    return _promoted(texture, scaled.clip(np.iinfo(wide).min).astype(wide))


def gather(texture: Texture, fetch: Fetch, coordinates: list[Lanes]) -> Lanes:
    """Return the four texels that filtering would blend, counterclockwise from the one at the lower left."""
    texels, _ = _footprint(texture, fetch, _positions(texture, coordinates))
    return _promoted(texture, texels[[2, 3, 1, 0]])


def _positions(texture: Texture, coordinates: list[Lanes]) -> list[Lanes]:
    """Return coordinates in texels, as doubles."""
    positions = []
    for values, length in zip(coordinates, texture.texels.extent, strict=False):
        position = np.nan_to_num(_flushed(values).astype(np.float64)).clip(-_MAX_COORDINATE, _MAX_COORDINATE)
        if texture.is_normalized:
            steps = 2.0 ** _coordinate_bits(length)
            position = np.floor(position * steps) / steps * length
        positions.append(position)
    return positions


def _coordinate_bits(length: int) -> int:
    """Return the fractional bits that are kept of a normalized coordinate."""
    return 21 + (length > 1 << 13) + (length > 1 << 16)


def _address_mode(texture: Texture, axis: int) -> int:
    mode = texture.address_modes[axis]
    return mode if texture.is_normalized or mode == _BORDER else _CLAMP


def _texel(texture: Texture, fetch: Fetch, indices: list[Lanes]) -> Lanes:
    """Return the texels at some indices, after applying the address modes to those outside the texture."""
    inside, is_border = [], np.False_
    for axis, (index, length) in enumerate(zip(indices, texture.texels.extent, strict=False)):
        mode = _address_mode(texture, axis)
        if mode == _WRAP:
            index = index % length
        elif mode == _MIRROR:
            index = np.minimum(index % (2 * length), ~index % (2 * length))
        elif mode == _BORDER:
            is_border = is_border | (index < 0) | (index >= length)
        inside.append(index.clip(0, length - 1))
    return np.where(is_border, 0, fetch(inside))


def _footprint(texture: Texture, fetch: Fetch, positions: list[Lanes]) -> tuple[Lanes, list[Lanes]]:
    """Return the texels around each position, with x changing fastest, and how far it is past the first."""
    first, fractions = np.divmod(np.floor((np.array(positions) - 0.5) * _ONE + 0.5).astype(np.int64), _ONE)
    texels = [_texel(texture, fetch, [*first + steps[:, None]]) for steps in _corners(len(positions))]
    return np.array(texels), [*fractions]


def _corners(dimensions: int) -> Lanes:
    """Return the steps in x, y and perhaps z from the first texel of a footprint to each of them."""
    return np.array([*itertools.product((0, 1), repeat=dimensions)])[:, ::-1]


def _weights(x: Lanes, y: Lanes, z: Lanes | None = None) -> Lanes:
    """Return the four weights of each plane. Every split is rounded, and all the weights add up to one."""

    def part(whole: Lanes, fraction: Lanes) -> Lanes:
        return (whole * fraction + _ONE // 2) >> _WEIGHT_BITS

    planes = []
    for plane in [_ONE] if z is None else [_ONE - z, z]:
        right = part(plane, x)
        left = plane - right
        first, last = part(left, _ONE - y), part(right, y)
        planes.append([first, right - last, left - first, last])
    return np.array(planes)


def _blend_floats(texels: Lanes, weights: Lanes) -> Lanes:
    """Blend in fixed point, scaled to the largest texel of each plane, and round to the texels' own type."""
    dtype, info = texels.dtype, np.finfo(texels.dtype)
    values = _flushed(texels).astype(np.float64)
    step = _last_place(np.abs(values * (weights > 0)).max(axis=1, keepdims=True), info) / 2**_GUARD_BITS
    terms = np.where(np.isfinite(values), np.trunc(values / step) * step * weights, values)
    total = terms.sum(axis=(0, 1), initial=-0.0) / _ONE
    step = _last_place(total, info)
    rounded = np.copysign(np.floor(np.abs(total) / step + 0.5) * step, total)
    return _flushed(rounded.astype(dtype)).astype(np.float32)


def _last_place(values: Lanes, info: np.finfo[Any]) -> Lanes:
    """Return the worth of the last bit that each value would have in a floating-point type."""
    return np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant)


def _flushed(values: Lanes) -> Lanes:
    """Replace subnormal float32 values with zeros of the same sign."""
    if values.dtype != np.float32:
        return values
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)


def _promoted(texture: Texture, texels: Lanes) -> Lanes:
    """Return texels as the 32-bit values that a kernel gets."""
    if texels.dtype.kind == "f" or texture.reads_integers or texels.itemsize == 4:
        return texels.astype(f"{texels.dtype.kind}4")
    return np.maximum(texels.astype(np.float32) / np.iinfo(texels.dtype).max, -1)
