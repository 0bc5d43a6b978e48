"""A kernel's attributes, as a mapping that can be assigned to."""

from __future__ import annotations

from typing import Any

from rawcuda import raw
from rawcuda.core.attributes import Attributes
from rawcuda.core.launch.kernel_limits import KernelLimits
from rawcuda.core.types.numbers import as_integer
from rawcuda.errors import ArgumentError, CudaError, reworded
from rawcuda.text import describe

_CLUSTER_LENGTH = "a number of blocks, unless the kernel was compiled with a cluster size; it needs sm_90"

# These are the attributes that cuFuncSetAttribute supports, and what each takes.
_WRITABLE = {
    "max_dynamic_shared_size_bytes": "at most the device's opt-in limit, less the static shared memory",
    "preferred_shared_memory_carveout": "a percentage, or -1 to leave the choice to the driver",
    "required_cluster_width": _CLUSTER_LENGTH,
    "required_cluster_height": _CLUSTER_LENGTH,
    "required_cluster_depth": _CLUSTER_LENGTH,
    "non_portable_cluster_size_allowed": "0 or 1; it needs sm_90",
    "cluster_scheduling_policy_preference": "a raw.CUclusterSchedulingPolicy; it needs sm_90",
}
_BAD_VALUE = (raw.CUDA_ERROR_INVALID_VALUE, raw.CUDA_ERROR_NOT_PERMITTED, raw.CUDA_ERROR_NOT_SUPPORTED)


class KernelAttributes(Attributes):
    """The `CU_FUNC_ATTRIBUTE_*` of one kernel, by their lower-case names."""

    def __init__(self, limits: KernelLimits) -> None:
        super().__init__("CUfunction_attribute", "CU_FUNC_ATTRIBUTE_", limits.attribute)
        self._limits = limits

    def __setitem__(self, name: str, value: Any) -> None:
        code = self._codes[name]
        if name not in _WRITABLE:
            raise ArgumentError(
                f"{name} is read-only; a kernel's writable attributes are {', '.join(_WRITABLE)}"
            )
        rule = f"{name} takes {_WRITABLE[name]}; got {describe(value)}"
        if (number := as_integer(value)) is None or not -(2**31) <= number < 2**31:
            raise ArgumentError(rule)
        try:
            self._limits.set_attribute(code, number)
        except CudaError as error:
            if error.code in _BAD_VALUE:
                raise reworded(error, f"{rule} ({error})") from None
            raise
