"""The functions that make and change tensor maps."""

from __future__ import annotations

import ctypes

from rawcuda import raw
from rawcuda.cpu.calls.table import Out, call
from rawcuda.cpu.executor.tensor_map import ELEMENT_TYPES, FIELDS, MAX_RANK, TensorMap
from rawcuda.cpu.status import require
from rawcuda.cpu.system import System

# The driver numbers three of the element types differently from PTX.
_RENUMBERED = {
    raw.CU_TENSOR_MAP_DATA_TYPE_FLOAT64: ELEMENT_TYPES.index("f64"),
    raw.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: ELEMENT_TYPES.index("bf16"),
    raw.CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ: ELEMENT_TYPES.index("f32.ftz"),
}


@call()
def cuTensorMapEncodeTiled(
    system: System, result: Out, dtype: int, rank: int, address: int, *rest: Out
) -> None:
    system.context()
    lengths, strides, box, steps, interleave, swizzle, promotion, fill = rest
    require(1 <= rank <= MAX_RANK, f"a tensor map has 1 to {MAX_RANK} axes, got {rank}")
    require(result and lengths and box and steps and (strides or rank == 1), "a pointer is NULL")
    require(0 <= promotion <= raw.CU_TENSOR_MAP_L2_PROMOTION_L2_256B, f"there is no L2 promotion {promotion}")
    require(min(dtype, interleave, swizzle, fill) >= 0)
    axes = strides[: rank - 1] if rank > 1 else [], lengths[:rank], box[:rank], steps[:rank]
    _put_map(result, TensorMap(address or 0, *axes, _RENUMBERED.get(dtype, dtype), interleave, swizzle, fill))


@call()
def cuTensorMapReplaceAddress(system: System, result: Out, address: int) -> None:
    system.context()
    require(result and address, "a pointer is NULL")
    _put_map(
        result, TensorMap.from_bytes(ctypes.string_at(result, FIELDS.itemsize))._replace(address=address)
    )


def _put_map(result: Out, tensor: TensorMap) -> None:
    violation = tensor.find_violation()
    require(not violation, f"the tensor map is not valid: {violation}")
    ctypes.memmove(result, tensor.to_bytes(), FIELDS.itemsize)
