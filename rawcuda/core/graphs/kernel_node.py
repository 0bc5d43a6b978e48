"""A graph's kernel launches, as the driver's update calls take them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

from rawcuda import raw
from rawcuda.core.launch.arguments import Converted
from rawcuda.core.launch.config import LaunchConfig
from rawcuda.core.launch.launcher import Launch
from rawcuda.core.lifetime.fast_calls import as_param
from rawcuda.core.lifetime.resource import Resource

_SIZES_BYTES = 24  # A CUlaunchConfig begins with the grid and the block, laid out as a node has them.
_SIZES_OFFSET = raw.CUDA_KERNEL_NODE_PARAMS.gridDimX.offset  # type: ignore[attr-defined]


class KernelNode:
    """One kernel launch in a graph: its present size and arguments, and what those need to stay alive."""

    __slots__ = (
        "_sizes",
        "arrays",
        "config",
        "green_context",
        "handle",
        "launch",
        "linked",
        "memory",
        "module",
        "parameters",
        "params",
        "resources",
        "stubs",
    )

    def __init__(
        self, handle: int, green_context: int, launch: Launch, arguments: Sequence[Converted]
    ) -> None:
        assert launch.config
        self.handle, self.green_context, self.launch = handle, green_context, launch
        self.module, layout = launch.launcher.module, launch.launcher.arguments
        self.memory, table = layout.new_block()
        for slot, argument in zip(layout.slots, arguments, strict=True):
            self.memory[slot.offset : slot.offset + len(argument.data)] = argument.data
        self.resources: list[tuple[Resource, ...]] = []  # This has what each argument points to.
        self.linked: list[tuple[Resource, ...]] = []  # This is what the graph last saw in `resources`.
        # This has other libraries' arrays, by the index of their argument. It is replaced, and never changed.
        self.arrays: dict[int, object] | None = arrays_by_index(arguments, 0)
        # The nodes of one kernel share this. It has each argument's update stub, and at None that of all.
        self.stubs: dict[int | None, Callable[..., None]] = {}
        self.parameters = raw.CUDA_KERNEL_NODE_PARAMS(
            launch.launcher.function, sharedMemBytes=launch.config.shared_bytes, kernelParams=table
        )
        self.params = as_param(handle), ctypes.byref(self.parameters)  # A bare driver function takes these.
        self._sizes = memoryview(self.parameters).cast("B")[_SIZES_OFFSET : _SIZES_OFFSET + _SIZES_BYTES]
        self.resize(launch.config)

    def set_arguments(
        self,
        changed: dict[KernelNode, None],
        indices: slice,
        span: slice,
        data: bytes,
        resources: list[tuple[Resource, ...]],
        arrays: dict[int, object] | None,
    ) -> None:
        """Replace one argument or all, whose bytes lie at `span`, and add this node to `changed`."""
        if self.arrays and len(resources) < len(self.resources):
            arrays = {at: old for at, old in self.arrays.items() if at != indices.start} | (arrays or {})
        # No function is called in these steps, so Ctrl-C cannot part an argument from what it needs.
        changed[self] = None
        self.memory[span], self.resources[indices], self.arrays = data, resources, arrays or None

    def resize(self, config: LaunchConfig) -> None:
        """Take the grid and the block from a configuration that has been checked."""
        self._sizes[:] = config.packed[:_SIZES_BYTES]
        self.config = config


def arrays_by_index(arguments: Sequence[Converted], first: int) -> dict[int, object] | None:
    """Return the other libraries' arrays among some arguments, the first of which has the index `first`."""
    return {index: each.arrays for index, each in enumerate(arguments, first) if each.arrays} or None
