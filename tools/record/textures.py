"""Samples textures of every kind on either driver. `python -m tools.record.textures` records a GPU."""

from __future__ import annotations

import itertools
import json
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rawcuda
from tools.record import FOLDER

FORMAT = 1
KERNELS = Path(__file__).parents[2] / "tests" / "kernels" / "textures.ptx"
SAMPLES = 96

_SHAPES = [(7,), (5, 7), (3, 5, 7)]
_MODES = [
    ("clamp", False),
    ("border", False),
    *((mode, True) for mode in ("clamp", "border", "wrap", "mirror")),
]
_FILTERS = ["nearest", "linear"]
_ODD_COORDINATES = [np.nan, np.inf, -np.inf, 1e30, -1e9, 70000.3, -0.0, 1, -1e-9, 1 - 2**-24, -1e-40]
_ODD_TEXELS = [np.nan, np.inf, -np.inf, -0.0, 0, 1, -3, 1e-6, 1e-40, -1e-40, 2e-38, 6e4]


class Case(NamedTuple):
    """One texture, and the kernel that reads it."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    channels: int = 1
    filter: str = "nearest"
    address: str | tuple[str, ...] = "clamp"
    normalized: bool = False
    as_float: bool = False
    is_over_buffer: bool = False
    has_odd_texels: bool = False
    kernel: str = "sample"

    def __str__(self) -> str:
        changed = (
            f"{name}={value}"
            for name, value in self._asdict().items()
            if value != self._field_defaults.get(name)
        )
        return " ".join(changed)


def cases() -> Iterator[Case]:
    for shape, chosen in itertools.product(_SHAPES, _FILTERS):
        base = Case(shape, filter=chosen)
        yield from (base._replace(address=mode, normalized=normalized) for mode, normalized in _MODES)
        yield base._replace(address=("wrap", "border", "mirror")[: len(shape)], normalized=True, channels=4)
        for dtype in ("float16", "float32"):
            yield base._replace(dtype=dtype, channels=2, has_odd_texels=True)
        for dtype in ("float16", "uint8", "int8", "uint16", "int16"):
            yield base._replace(dtype=dtype, channels=2, address="border", as_float=dtype != "float16")
    for dtype in ("uint8", "int8", "uint16", "int16", "uint32", "int32"):
        yield Case((5, 7), dtype, 2, address="border", kernel="sample_integers")
        yield Case((7,), dtype, 4, is_over_buffer=True, kernel="sample_integers")
    for dtype in ("float32", "float16", "int8"):
        yield Case((7,), dtype, is_over_buffer=True, as_float=dtype == "int8")
    for mode, normalized in _MODES:
        base = Case((5, 7), address=mode, normalized=normalized)
        yield base._replace(channels=2, kernel="gather")
        for chosen in _FILTERS:
            yield base._replace(filter=chosen, is_over_buffer=True)
    yield from (Case((5, 7), filter=chosen, kernel="sample_levels") for chosen in _FILTERS)
    # The precision of a normalized coordinate depends on the texture's size.
    large = [
        (1000,),
        (8192,),
        (8193,),
        (40000,),
        (1 << 17,),
        (3, 20000),
        (20000, 3),
        (2, 2, 16384),
        (9000, 2, 2),
    ]
    large += [(1 << 16,), (65537,), (130, 8200)]
    yield from (Case(shape, filter="linear", address="wrap", normalized=True) for shape in large)


def inputs_of(case: Case) -> tuple[Any, Any]:
    """Return a case's texels and its coordinates. NumPy promises never to change what RandomState gives."""
    random = np.random.RandomState(zlib.crc32(str(case).encode()))
    shape, dtype = case.shape + (case.channels,) * (case.channels > 1), np.dtype(case.dtype)
    if case.has_odd_texels:
        texels = random.choice(_ODD_TEXELS, shape).astype(dtype)
    elif dtype.kind == "f":
        texels = (random.uniform(-1, 1, shape) * 2.0 ** random.randint(-4, 5, shape)).astype(dtype)
    else:
        texels = np.frombuffer(random.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    size = np.array((*case.shape[::-1], 1, 1)[:3])
    coordinates = random.uniform(-0.1, 1.1, (SAMPLES, 3))
    coordinates[:20] = random.uniform(-2, 3, (20, 3))
    coordinates[20:40] = random.randint(-2, 2 * size + 3, (20, 3)) / (
        2 * size
    )  # These are edges and centres.
    coordinates *= 1 if case.normalized else size
    coordinates[-len(_ODD_COORDINATES) :, 0] = _ODD_COORDINATES
    return texels, coordinates.astype(np.float32)


def run(ctx: rawcuda.Context, module: rawcuda.Module, case: Case) -> Any:
    """Return the four values that each thread reads."""
    texels, coordinates = inputs_of(case)
    data, dimensions = texels, len(case.shape)
    if case.is_over_buffer:
        data = ctx.upload(texels, pitched=dimensions == 2)
        dimensions = 0 if dimensions == 1 else dimensions
    options = {
        name: getattr(case, name) for name in ("filter", "address", "normalized", "channels", "as_float")
    }
    out = ctx.alloc((SAMPLES, 4), np.int32 if case.kernel == "sample_integers" else np.float32)
    with ctx.texture(data, **options) as texture:
        module.kernels[case.kernel].launch(
            texture, dimensions, ctx.upload(coordinates), out, grid=1, block=SAMPLES
        )
        return out.download()


def record(folder: Path) -> None:
    with rawcuda.Context(driver="cuda") as ctx:
        origin = {"format": FORMAT, "device": ctx.device.name, "cuda": rawcuda.raw.load("cuda").version}
        module = ctx.load(KERNELS)
        results = np.array([run(ctx, module, case).view("<u4") for case in cases()])
    names = np.array([str(case) for case in cases()])
    np.savez_compressed(folder / "textures.npz", origin=json.dumps(origin), cases=names, results=results)


if __name__ == "__main__":
    record(Path(sys.argv[1]) if sys.argv[1:] else FOLDER)
