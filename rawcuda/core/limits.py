"""A context's limits, as a mapping that can be assigned to."""

from __future__ import annotations

from ctypes import c_size_t
from functools import partial

import numpy as np

from rawcuda import raw
from rawcuda.core.attributes import Attributes
from rawcuda.core.lifetime.resource import Resource
from rawcuda.errors import ArgumentError, CudaError, reworded
from rawcuda.text import describe

# The driver fixes each of these limits when a kernel first calls that function.
_FIXED_BY = {"malloc_heap_size": "malloc", "printf_fifo_size": "printf"}


class Limits(Attributes):
    """The `CU_LIMIT_*` of one context, by their lower-case names."""

    def __init__(self, context: Resource) -> None:
        super().__init__("CUlimit", "CU_LIMIT_", partial(_read_limit, context))
        self._context = context

    def __setitem__(self, name: str, value: int) -> None:
        code = self._codes[name]
        if not isinstance(value, int | np.integer):
            raise ArgumentError(f"the limit {name} is an integer, got {describe(value)}")
        self._context.state.refuse_in_capture("change a limit")
        with self._context.activated() as cu:
            try:
                cu.cuCtxSetLimit(code, value)
            except CudaError as error:
                if error.code == raw.CUDA_ERROR_INVALID_VALUE and name in _FIXED_BY:
                    raise reworded(
                        error, f"{error}. Set {name} before any kernel uses {_FIXED_BY[name]}"
                    ) from None
                raise


def _read_limit(context: Resource, code: int) -> int:
    with context.activated() as cu:
        cu.cuCtxGetLimit(value := c_size_t(), code)
    return value.value
