"""Tensor maps, which tell the tensor memory accelerator (TMA) how to copy tiles of an array.

The driver refuses a bad map with a bare CUDA_ERROR_INVALID_VALUE, so each of its rules is checked here first.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from ctypes import c_uint32, c_uint64
from typing import Any, NamedTuple

from rawcuda import raw
from rawcuda.core.interop.kernel_argument import KernelArgument, PackedArgument, ParameterSlot
from rawcuda.core.lifetime.closeable import ProcessBound
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.types.choices import check_choice
from rawcuda.core.types.dtypes import dtype_name
from rawcuda.core.types.layout import Layout, Region, ShapeLike
from rawcuda.core.types.numbers import ConversionError, checked_integers
from rawcuda.errors import ArgumentError, DriverError
from rawcuda.text import counted, show_number

_MAX_AXES, _MAX_LENGTH, _MAX_STRIDE, _MAX_BOX_LENGTH, _MAX_STEP = 5, 2**32, 2**40 - 1, 256, 8
_ALIGNMENT = 16

_FLOAT_TYPES = {
    "float16": raw.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    "bfloat16": raw.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    "float32": raw.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    "float64": raw.CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
}
_TYPES = _FLOAT_TYPES | {
    "int32": raw.CU_TENSOR_MAP_DATA_TYPE_INT32,
    "int64": raw.CU_TENSOR_MAP_DATA_TYPE_INT64,
}
# The driver has no name for any other dtype, so those are copied as bits.
_BITS = {
    1: raw.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: raw.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: raw.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    8: raw.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}
_CHOICES: Mapping[str, Mapping[Any, int]] = {
    "interleave": {
        None: raw.CU_TENSOR_MAP_INTERLEAVE_NONE,
        16: raw.CU_TENSOR_MAP_INTERLEAVE_16B,
        32: raw.CU_TENSOR_MAP_INTERLEAVE_32B,
    },
    "swizzle": {
        None: raw.CU_TENSOR_MAP_SWIZZLE_NONE,
        32: raw.CU_TENSOR_MAP_SWIZZLE_32B,
        64: raw.CU_TENSOR_MAP_SWIZZLE_64B,
        128: raw.CU_TENSOR_MAP_SWIZZLE_128B,
    },
    "l2_promotion": {
        None: raw.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        64: raw.CU_TENSOR_MAP_L2_PROMOTION_L2_64B,
        128: raw.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        256: raw.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
    },
    "fill": {
        "zero": raw.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        "nan": raw.CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA,
    },
}


class Tiling(NamedTuple):
    """How a tensor map cuts an array into boxes. These are the arguments of `Buffer.tensor_map`."""

    box: tuple[int, ...]
    steps: tuple[int, ...]
    interleave: int | None
    swizzle: int | None
    l2_promotion: int | None
    fill: str

    def box_bytes(self, itemsize: int) -> int:
        """Return the bytes that one copy of a box moves."""
        return itemsize * math.prod(-(-length // step) for length, step in zip(*self[:2], strict=True))


class TensorMap(ProcessBound, KernelArgument):
    """The argument for a kernel's `const __grid_constant__ CUtensorMap`. It keeps its buffer alive.

    `Buffer.tensor_map` makes one.
    """

    __slots__ = ("_argument", "_layout", "_tiling")

    def __init__(self, allocation: Allocation, region: Region, tiling: Tiling) -> None:
        state = allocation.state
        max_box_bytes = state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)
        if problem := next(violations(region, tiling, max_box_bytes), None):
            raise ArgumentError(f"cannot make a tensor map of {region.layout}: {problem}")
        _require_support(state)
        with allocation.activated() as cu:
            cu.cuTensorMapEncodeTiled(encoded := raw.CUtensorMap(), *driver_arguments(region, tiling))
        self._argument = PackedArgument(bytes(encoded), (allocation,))
        self._layout, self._tiling = region.layout, tiling

    @property
    def box(self) -> tuple[int, ...]:
        """The shape of the part of the buffer that one copy covers."""
        return self._tiling.box

    @property
    def box_bytes(self) -> int:
        """The bytes that one copy moves, which is what an `mbarrier` has to expect."""
        return self._tiling.box_bytes(self._layout.dtype.itemsize)

    def __bytes__(self) -> bytes:
        """Return the `CUtensorMap`, to store in device memory. The bytes alone keep nothing alive."""
        self._argument.resources[0].acquire_lease()
        return self._argument.data

    def __repr__(self) -> str:
        return f"<TensorMap of {self._layout} in boxes of {self.box}>"

    def _as_argument(self, slot: ParameterSlot, user: Resource, is_strided: bool) -> PackedArgument:
        if not slot.is_struct:
            raise ConversionError(
                "got a tensor map, which needs a parameter declared `const __grid_constant__ CUtensorMap`"
            )
        slot.require_size("a tensor map", len(self._argument.data))
        if self._argument.resources[0].state is not user.state:
            raise ConversionError("got a tensor map of another context; make one from ctx.admit(buffer)")
        return self._argument


def read_tiling(box: ShapeLike, steps: ShapeLike | None, **choices: Any) -> Tiling:
    """Check the types of what a user gave to `Buffer.tensor_map`."""
    for name, value in choices.items():
        check_choice(name, value, _CHOICES[name])
    lengths = checked_integers("box", box)
    strides = (1,) * len(lengths) if steps is None else checked_integers("steps", steps)
    return Tiling(lengths, strides, **choices)


def violations(region: Region, tiling: Tiling, max_box_bytes: int) -> Iterator[str]:
    """Yield the rules that a tensor map would break. Only the first is sure to make sense."""
    yield from _array_violations(region, tiling)
    yield from _box_violations(region.layout, tiling)
    if (nbytes := tiling.box_bytes(region.layout.dtype.itemsize)) > max_box_bytes:
        yield f"a box must fit in {max_box_bytes:,} bytes of shared memory, and {tiling.box} is {nbytes:,}"
    if tiling.fill == "nan" and dtype_name(region.layout.dtype) not in _FLOAT_TYPES:
        yield f'fill="nan" needs one of the dtypes {", ".join(_FLOAT_TYPES)}'


def driver_arguments(region: Region, tiling: Tiling) -> tuple[Any, ...]:
    """Return the arguments of cuTensorMapEncodeTiled after the first. Its axes start with the innermost."""
    address, (shape, strides, dtype, *_) = region
    # The stride of an axis with one element can be anything, and is never used.
    outer_strides = [stride * (length > 1) for length, stride in zip(shape[:-1], strides, strict=False)]
    return (
        _TYPES.get(dtype_name(dtype), _BITS[dtype.itemsize]),
        len(shape),
        address,
        *((c_uint64 * len(shape))(*values[::-1]) for values in (shape, outer_strides)),
        *((c_uint32 * len(shape))(*values[::-1]) for values in (tiling.box, tiling.steps)),
        *(codes[getattr(tiling, name)] for name, codes in _CHOICES.items()),
    )


def _array_violations(region: Region, tiling: Tiling) -> Iterator[str]:
    address, (shape, strides, dtype, *_) = region
    alignment = max(_ALIGNMENT, tiling.interleave or 0)
    if dtype.itemsize not in _BITS:
        yield f"an element must have 1, 2, 4 or 8 bytes, and has {dtype.itemsize}; use buffer.view"
    if not 1 <= len(shape) <= _MAX_AXES:
        yield f"the buffer must have 1 to {_MAX_AXES} axes, and has {len(shape)}"
    if tiling.interleave and len(shape) < 3:
        yield f"interleave needs a buffer with at least 3 axes, and this has {len(shape)}"
    for axis, length in enumerate(shape):
        if not 1 <= length <= _MAX_LENGTH:
            yield f"an axis must have 1 to 2**32 elements, and axis {axis} has {length:,}"
    if shape[-1] > 1 and strides[-1] != dtype.itemsize:
        advice = "; map buffer.T instead" if strides[0] == dtype.itemsize else ""
        yield f"the last axis must be contiguous, and its stride is {counted(strides[-1], 'byte')}{advice}"
    if address % alignment:
        yield f"the address must be a multiple of {alignment} bytes, and is {address:#x}"
    for axis, (length, stride) in enumerate(zip(shape[:-1], strides, strict=False)):
        if length > 1 and not 0 <= stride <= _MAX_STRIDE:
            yield f"a stride must be from 0 to 2**40 - 1 bytes, and that of axis {axis} is {stride:,}"
        if length > 1 and stride % alignment:
            yield (
                f"a stride must be a multiple of {alignment} bytes, and that of axis {axis} is {stride:,}; "
                "pad the rows, as pitched=True does"
            )


def _box_violations(layout: Layout, tiling: Tiling) -> Iterator[str]:
    for name, values, limit in [("box", tiling.box, _MAX_BOX_LENGTH), ("steps", tiling.steps, _MAX_STEP)]:
        if len(values) != len(layout.shape):
            yield f"{name} must have a number for each of the buffer's axes, and has {len(values)}"
        for axis, value in enumerate(values):
            if not 1 <= value <= limit:
                yield f"{name}[{axis}] must be 1 to {limit}, and is {show_number(value)}"
    row_bytes = tiling.box[-1] * layout.dtype.itemsize
    row = f"box[-1] = {tiling.box[-1]} makes it {row_bytes}"
    if row_bytes % _ALIGNMENT:
        yield f"a row of the box must be a multiple of {_ALIGNMENT} bytes, and {row}"
    if not tiling.interleave and tiling.swizzle and row_bytes > tiling.swizzle:
        yield f"with swizzle={tiling.swizzle} a row of the box must be at most that many bytes, and {row}"
    if not tiling.interleave and tiling.steps[-1] != 1:
        yield f"without interleave the last axis cannot be stepped, and steps[-1] is {tiling.steps[-1]}"
    if tiling.interleave == 32 and tiling.swizzle != 32:
        yield f"interleave=32 needs swizzle=32, got {tiling.swizzle}"


def _require_support(state: ContextState) -> None:
    device = state.device
    if state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED):
        return
    major, minor = device.compute_capability
    raise DriverError(
        f"tensor maps need compute capability 9.0 or later, and {device.name} has {major}.{minor}"
    )
