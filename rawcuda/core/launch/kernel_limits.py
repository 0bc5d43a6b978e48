"""The launch configurations that one kernel can have on its device.

The driver checks these too, but it gives no reason, and a launch that it refuses invalidates a graph capture.
"""

from __future__ import annotations

import math
import operator
from ctypes import c_int
from functools import cached_property
from typing import Any, NamedTuple

from rawcuda import raw
from rawcuda.core.launch.config import Dimensions, LaunchConfig, LaunchOptions, cluster_lengths, three_lengths
from rawcuda.core.loading.loaded_module import LoadedModule
from rawcuda.core.types.numbers import as_integer
from rawcuda.errors import ArgumentError, ImageError
from rawcuda.raw.calls import refusal

_WARP_SIZE = 32
_MAX_PORTABLE_CLUSTER = 8  # Every device with clusters can run one of this many blocks.


class _Bounds(NamedTuple):
    """The limits that never change once a kernel is loaded."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    threads: int
    shared_bytes: int  # This is the most dynamic shared memory that the kernel can opt in to.
    cluster: tuple[int, ...] | None  # This is the cluster size that the kernel was compiled for, if any.
    needs_cluster: bool


class KernelLimits:
    """Turns launch options into a configuration for one kernel, and checks it."""

    def __init__(self, module: LoadedModule, symbol: str, function: int) -> None:
        self._module, self._symbol, self._function = module, symbol, function
        required_block = module.required_block(symbol)
        self._required_block = three_lengths(required_block) if required_block else None
        self._best_blocks: dict[int, int] = {}
        self._shared_bytes_allowed = 0
        # The launch stubs keep checked configurations here, by the values of their options.
        self.configs: dict[tuple[object, ...], LaunchConfig] = {}

    def attribute(self, code: int) -> int:
        """Return one `CU_FUNC_ATTRIBUTE_*`."""
        with self._module.activated() as cu:
            cu.cuFuncGetAttribute(value := c_int(), code, self._function)
        return value.value

    def set_attribute(self, code: int, value: int) -> None:
        """Set one `CU_FUNC_ATTRIBUTE_*`, and forget the limits that may depend on it."""
        with self._module.activated() as cu:
            cu.cuFuncSetAttribute(self._function, code, value)
        vars(self).pop("_bounds", None)
        self._best_blocks, self._shared_bytes_allowed = {}, 0
        self.configs.clear()

    def configure(self, options: LaunchOptions) -> LaunchConfig | None:
        """Return the configuration that the options ask for, or None if they ask for no elements."""
        grid, block, given = options.grid, options.block, options.elements
        if given is not None:
            if grid is not None or (elements := as_integer(given)) is None or elements < 0:
                raise ArgumentError(
                    f"elements takes a count, in place of grid; got elements={given!r}, grid={grid!r}"
                )
            if not elements:
                return None
            if block is None:
                whole_warps = elements + -elements % _WARP_SIZE
                block = self._required_block or min(self.best_block(options.shared_bytes), whole_warps)
            threads = block if type(block) is int else LaunchConfig(LaunchOptions(1, block)).threads_per_block
            cluster = self._bounds.cluster if options.cluster is None else cluster_lengths(options.cluster)
            width = max(cluster[0], 1) if cluster else 1
            grid = -(-elements // (max(threads, 1) * width)) * width
        return LaunchConfig(options._replace(grid=grid, block=block))

    def find_violation(self, config: LaunchConfig) -> str | None:
        """Say what a launch asks for that the kernel or the device cannot give, or return None."""
        if problem := self._find_size_violation(config):
            return problem
        cluster = config.cluster or self._bounds.cluster
        if self._bounds.cluster not in (None, cluster):
            return f"it requires cluster={self._bounds.cluster}, got {cluster}"
        if cluster and (0 in cluster or any(map(operator.mod, config.grid, cluster))):
            return f"the grid {config.grid} is no whole number of clusters of {cluster}"
        if not config.shared_bytes and self._needs_dynamic_shared_memory:
            return "it uses dynamic shared memory (an `extern __shared__` array), but shared_bytes is 0"
        return None

    def opt_in_shared_memory(self, shared_bytes: int) -> None:
        """Let the kernel have more dynamic shared memory than the default of 48 KiB, if it needs that."""
        if shared_bytes > self._shared_bytes_allowed:
            code = raw.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if shared_bytes > (allowed := self.attribute(code)):
                with self._module.activated() as cu:
                    cu.cuFuncSetAttribute(self._function, code, allowed := self._bounds.shared_bytes)
            self._shared_bytes_allowed = allowed

    def check_residency(self, config: LaunchConfig) -> None:
        """Raise CudaError if the blocks of a cluster, or of a cooperative launch, cannot all run at once."""
        state, cluster = self._module.state, config.cluster or self._bounds.cluster
        if self._bounds.needs_cluster and not cluster:
            raise refusal("the kernel must be launched with cluster=", raw.CUDA_ERROR_INVALID_CLUSTER_SIZE)
        if cluster:
            fitting = self._max_active_clusters(config, cluster) * math.prod(cluster)
        elif config.cooperative:
            processors = state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
            fitting = self.occupancy(config.block, config.shared_bytes) * processors
        if config.cooperative and math.prod(config.grid) > fitting:
            raise refusal(
                "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE: a cooperative launch runs all its blocks together; "
                f"{fitting:,} such blocks can run at once",
                raw.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
            )

    def cluster_occupancy(self, block: Dimensions, cluster: Dimensions | None, shared_bytes: int) -> int:
        """Return how many clusters of such blocks the whole device can run at once."""
        self._checked(block, shared_bytes)
        lengths = self._bounds.cluster if cluster is None else cluster_lengths(cluster)
        if not lengths or 0 in lengths:
            raise ArgumentError(f"cluster takes one to three positive integers, got {cluster!r}")
        config = LaunchConfig(LaunchOptions(lengths, block, shared_bytes, cluster=cluster))
        return self._max_active_clusters(config, lengths)

    def occupancy(self, block: Dimensions, shared_bytes: int) -> int:
        """Return how many such blocks each multiprocessor can run at once."""
        threads = self._checked(block, shared_bytes).threads_per_block
        with self._module.activated() as cu:
            cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                count := c_int(), self._function, threads, shared_bytes
            )
        return count.value

    def best_block(self, shared_bytes: int) -> int:
        """Return the number of threads in a block that fills the device best."""
        if self._required_block:
            return math.prod(self._required_block)
        if type(shared_bytes) is not int or shared_bytes not in self._best_blocks:
            shared_bytes = self._checked(1, shared_bytes).shared_bytes
            with self._module.activated() as cu:
                no_function, best = raw.CUoccupancyB2DSize(), c_int()
                cu.cuOccupancyMaxPotentialBlockSize(
                    c_int(), best, self._function, no_function, shared_bytes, 0
                )
            self._best_blocks[shared_bytes] = best.value
        return self._best_blocks[shared_bytes]

    def describe_resources(self) -> str:
        return (
            f"each thread takes {self.attribute(raw.CU_FUNC_ATTRIBUTE_NUM_REGS)} registers and "
            f"{self.attribute(raw.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES):,} bytes of local memory, and each "
            f"block {self.attribute(raw.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES):,} bytes of static shared memory"
        )

    @cached_property
    def _bounds(self) -> _Bounds:
        of_device = self._module.state.device_attribute
        grid, block = (
            tuple(of_device(first + axis) for axis in range(3))
            for first in (raw.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, raw.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)
        )
        shared_bytes = of_device(raw.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        shared_bytes -= self.attribute(raw.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        cluster: tuple[int, ...] = (0,)
        needs_cluster = False
        if of_device(raw.CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH):
            cluster = tuple(
                self.attribute(raw.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis) for axis in range(3)
            )
            needs_cluster = bool(self.attribute(raw.CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET))
        threads = self.attribute(raw.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        return _Bounds(grid, block, threads, shared_bytes, cluster if all(cluster) else None, needs_cluster)

    @cached_property
    def _needs_dynamic_shared_memory(self) -> bool:
        if not (declared := self._module.kernel_declaration(self._symbol)):
            return False
        kernel, description = declared
        variables = description.globals.by_symbol.values()
        if not any(variable.space == "shared" and not variable.nbytes for variable in variables):
            return False  # Most modules stop here, and their bodies are never parsed.
        from rawcuda.ptx.shared_memory import needs_dynamic_shared_memory

        try:
            return needs_dynamic_shared_memory(kernel, description)
        except ImageError:
            return (
                False  # The driver has accepted this PTX, so syntax that rawcuda does not know is no error.
            )

    def _max_active_clusters(self, config: LaunchConfig, cluster: tuple[int, ...]) -> int:
        """Return how many clusters can run at once. Raises CudaError for a size that cannot run at all."""
        state, blocks = self._module.state, math.prod(cluster)
        if not state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH):
            message = (
                f"CUDA_ERROR_NOT_SUPPORTED: clusters need sm_90, and {state.device.name} cannot launch them"
            )
            raise refusal(message, raw.CUDA_ERROR_NOT_SUPPORTED)
        plain = LaunchConfig(
            LaunchOptions(cluster, config.block, config.shared_bytes, cluster=config.cluster)
        )
        packed, count = raw.CUlaunchConfig.from_buffer_copy(plain.packed), c_int()
        with self._module.activated() as cu:
            if blocks > _MAX_PORTABLE_CLUSTER:
                cu.cuFuncSetAttribute(
                    self._function, raw.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
                )
                cu.cuOccupancyMaxPotentialClusterSize(count, self._function, packed)
                if blocks > count.value:
                    raise refusal(
                        f"CUDA_ERROR_INVALID_CLUSTER_SIZE: on {state.device.name} a cluster holds at most "
                        f"{count.value} such blocks, got {blocks}",
                        raw.CUDA_ERROR_INVALID_CLUSTER_SIZE,
                    )
            cu.cuOccupancyMaxActiveClusters(count, self._function, packed)
        return count.value

    def _find_size_violation(self, config: LaunchConfig) -> str | None:
        bounds = self._bounds
        for name, lengths, limits in (
            ("grid", config.grid, bounds.grid),
            ("block", config.block, bounds.block),
        ):
            if 0 in lengths or any(map(operator.gt, lengths, limits)):
                axis = next(axis for axis in range(3) if not 1 <= lengths[axis] <= limits[axis])
                return f"{name}.{'xyz'[axis]} takes 1 to {limits[axis]}, got {lengths[axis]}"
        if self._required_block and config.block != self._required_block:
            return f"it was compiled for block={self._required_block}, got {config.block}"
        if (threads := config.threads_per_block) > bounds.threads:
            resources = self.describe_resources()
            return f"a block of it holds at most {bounds.threads} threads, got {threads}; {resources}"
        if config.shared_bytes > bounds.shared_bytes:
            return (
                f"shared_bytes takes at most {bounds.shared_bytes:,}, got {config.shared_bytes:,}; "
                f"{self.describe_resources()}"
            )
        return None

    def _checked(self, block: Any, shared_bytes: int) -> LaunchConfig:
        """Check the block of an occupancy query, and give the kernel the shared memory that it asks about."""
        config = LaunchConfig(LaunchOptions(1, block, shared_bytes))
        if problem := self._find_size_violation(config):
            raise ArgumentError(f"invalid block size or shared memory for this kernel: {problem}")
        self.opt_in_shared_memory(config.shared_bytes)
        return config
