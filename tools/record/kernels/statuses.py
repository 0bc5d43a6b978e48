"""Records how the driver answers calls about clusters and tensor maps, most of which are invalid."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_void_p
from typing import Any

import rawcuda
from rawcuda import raw
from tools.record.kernels.case import TensorMap

MODULE = b""".version 8.0\n.target sm_90\n.address_size 64
.visible .entry plain() { ret; }
.visible .entry fixed() .explicitcluster .reqnctapercluster 2, 1, 1 { ret; }
.visible .entry explicit() .explicitcluster { ret; }
.visible .entry ranked() .maxclusterrank 2 { ret; }
"""
CLUSTERS = [
    None,
    (1, 1, 1),
    (2, 1, 1),
    (1, 2, 1),
    (3, 1, 1),
    (4, 2, 1),
    (4, 4, 1),
    (8, 4, 1),
    (0, 0, 0),
    (2, 0, 1),
]
ATTRIBUTES = [
    "CLUSTER_SIZE_MUST_BE_SET",
    "REQUIRED_CLUSTER_WIDTH",
    "REQUIRED_CLUSTER_HEIGHT",
    "REQUIRED_CLUSTER_DEPTH",
    "NON_PORTABLE_CLUSTER_SIZE_ALLOWED",
    "CLUSTER_SCHEDULING_POLICY_PREFERENCE",
]
# Each of these is a kernel, and the attributes that are set before it is tried.
KERNELS: list[tuple[str, dict[int, int]]] = [
    *((name, {}) for name in ("plain", "fixed", "explicit", "ranked")),
    ("plain", {4: 1}),
    ("plain", {1: 2, 2: 1, 3: 1}),
    ("plain", {1: 2}),
    ("fixed", {1: 4, 0: 0, 5: 1}),
    ("plain", {1: -1, 4: 2, 5: 3}),
]
MATRIX = TensorMap("FLOAT16", (64, 8, 2), (128, 1024), (16, 4, 1))
MAPS: list[dict[str, Any]] = [
    {},
    *({"dimensions": (64, length, 2)} for length in (0, 2, 2**32, 2**32 + 1)),
    *({"dimensions": (16,) * rank, "strides": (32,) * 5, "box": (8,) * 6} for rank in (0, 1, 5, 6)),
    *({"strides": (stride, 1024)} for stride in (0, 16, 136, 2**40 - 16, 2**40)),
    *({"box": box} for box in ((0, 4, 1), (4, 4, 1), (256, 1, 1), (8, 257, 1), (256, 256, 1), (256, 256, 2))),
    *({"box": (256, 228, 2), "steps": steps} for steps in ((1, 1, 1), (1, 2, 1))),
    *({"box": (256, length, 2)} for length in (227, 229)),
    *({"steps": steps} for steps in ((0, 1, 1), (2, 1, 1), (9, 1, 1), (1, 0, 1), (1, 8, 1), (1, 9, 1))),
    *({"swizzle": swizzle, "box": (32, 4, 1)} for swizzle in range(8)),
    *({"promotion": promotion} for promotion in (3, 4)),
    *({"fill": fill, "dtype": dtype} for fill in (1, 2) for dtype in ("UINT16", "BFLOAT16")),
    {"dtype": "16U4_ALIGN8B", "box": (32, 4, 1)},
    {"interleave": 3},
]


def answers(ctx: rawcuda.Context, cu: raw.Api) -> dict[str, str]:
    """Return the answer to each call, by a description of the call."""
    with ctx.activate(), ctx.alloc(4096, "u1") as tensor:
        found = _tensor_map_answers(cu, tensor.address)
        for name, settings in KERNELS:
            with ctx.load(MODULE) as module:
                for question, answer in _cluster_answers(cu, module.kernels[name].handle, settings).items():
                    found[f"{name} {settings}: {question}"] = answer
                cu.cuCtxSynchronize()
    return found


def _status(cu: raw.Api, name: str, *arguments: Any) -> str:
    return raw.CUresult(getattr(cu.unchecked, name)(*arguments)).name.removeprefix("CUDA_")


def _tensor_map_answers(cu: raw.Api, address: int) -> dict[str, str]:
    encoded = raw.CUtensorMap()
    found = {
        f"encode {changes}": _status(
            cu, "cuTensorMapEncodeTiled", encoded, *MATRIX._replace(**changes).arguments(address)
        )
        for changes in MAPS
    }
    for place, start in {"null": 0, "nowhere": 4096, "+8": address + 8, "+16": address + 16}.items():
        found[f"encode at {place}"] = _status(cu, "cuTensorMapEncodeTiled", encoded, *MATRIX.arguments(start))
        found[f"replace with {place}"] = _status(cu, "cuTensorMapReplaceAddress", encoded, start)
    return found


def _cluster_answers(cu: raw.Api, function: int, settings: dict[int, int]) -> dict[str, str]:
    numbers = [getattr(raw, f"CU_FUNC_ATTRIBUTE_{name}") for name in ATTRIBUTES]
    found = {
        f"set {ATTRIBUTES[index]}": _status(cu, "cuFuncSetAttribute", function, numbers[index], value)
        for index, value in settings.items()
    }
    result = c_int()
    found["attributes"] = " ".join(
        str(result.value) if _status(cu, "cuFuncGetAttribute", result, number, function) == "SUCCESS" else "?"
        for number in numbers
    )
    for cluster in CLUSTERS:
        config = raw.CUlaunchConfig(8, 4, 1, 32, 1, 1)
        if cluster:
            attribute = raw.CUlaunchAttribute(raw.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            size = attribute.value.clusterDim
            size.x, size.y, size.z = cluster
            config.attrs, config.numAttrs = ctypes.pointer(attribute), 1
        launch = _status(cu, "cuLaunchKernelEx", config, function, (c_void_p * 1)(), None)
        active = _status(cu, "cuOccupancyMaxActiveClusters", result, function, config)
        active = ("some" if result.value else "none") if active == "SUCCESS" else active
        largest = _status(cu, "cuOccupancyMaxPotentialClusterSize", result, function, config)
        largest = str(result.value) if largest == "SUCCESS" else largest
        found[f"cluster {cluster}"] = f"launch {launch}, active {active}, largest {largest}"
    return found
