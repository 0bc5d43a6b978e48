"""How one kernel can be launched on its device: occupancy, sizes and shared memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from ctypes import c_int
from typing import Any

from rawcuda import raw
from rawcuda.core import geometry
from rawcuda.core.geometry import Dimensions
from rawcuda.core.program import Program
from rawcuda.errors import ArgumentError

_WARP = 32


class KernelLimits:
    def __init__(self, program: Program, function: int, required_block: Sequence[int] | None) -> None:
        self._program, self._function, self._required_block = program, function, required_block
        self._best_blocks: dict[int, int] = {}

    def attribute(self, code: int) -> int:
        with self._program.use() as cu:
            cu.cuFuncGetAttribute(value := c_int(), code, self._function)
        return value.value

    def configure(
        self,
        stream: int,
        grid: Dimensions | None,
        block: Dimensions | None,
        shared_bytes: int,
        elements: Any = None,
        cooperative: bool = False,
        cluster: Dimensions | None = None,
    ) -> bytes | None:
        """A packed configuration, or None if there are no elements."""
        if elements is not None:
            if grid is not None or not hasattr(elements, "__index__") or elements < 0:
                raise ArgumentError(
                    f"elements takes a count, in place of grid; got elements={elements!r}, grid={grid!r}"
                )
            if not elements:
                return None
            elements = operator.index(elements)
            if block is None:
                block = self._required_block or min(
                    self.best_block(shared_bytes), elements + -elements % _WARP
                )
            grid = -(-elements // max(geometry.threads_in(block), 1))
        return geometry.with_attributes(
            geometry.pack_config(grid, block, shared_bytes, stream), cooperative, cluster
        )

    def excess(self, config: bytes) -> str | None:
        """What a configuration asks that cannot be had. If nothing, the kernel is given its shared memory."""
        device = self._program.state.device
        if problem := geometry.excess(config, device, self.attribute, self._required_block):
            return problem
        if geometry.CONFIG.unpack(config)[6] > self.attribute(
            raw.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        ):
            most = geometry.most_shared_bytes(device, self.attribute)
            with self._program.use() as cu:
                cu.cuFuncSetAttribute(
                    self._function, raw.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most
                )
        return None

    def occupancy(self, block: Dimensions, shared_bytes: int) -> int:
        self._check(block, shared_bytes)
        with self._program.use() as cu:
            threads = geometry.threads_in(block)
            cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                count := c_int(), self._function, threads, shared_bytes
            )
        return count.value

    def best_block(self, shared_bytes: int) -> int:
        if self._required_block:
            return geometry.threads_in(self._required_block)
        if shared_bytes not in self._best_blocks:
            self._check(1, shared_bytes)
            with self._program.use() as cu:
                no_function = raw.CUoccupancyB2DSize()
                cu.cuOccupancyMaxPotentialBlockSize(
                    c_int(), best := c_int(), self._function, no_function, shared_bytes, 0
                )
            self._best_blocks[shared_bytes] = best.value
        return self._best_blocks[shared_bytes]

    def _check(self, block: Dimensions, shared_bytes: int) -> None:
        if problem := self.excess(geometry.pack_config(1, block, shared_bytes, 0)):
            raise ArgumentError(f"the kernel cannot run so: {problem}")
