"""The kernel launches of a graph, and their updates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rawcuda.core.graphs.kernel_node import KernelNode, arrays_by_index
from rawcuda.core.graphs.resource import GraphResource
from rawcuda.core.graphs.update_stub import make_stub
from rawcuda.core.launch.config import Dimensions, LaunchConfig
from rawcuda.core.lifetime.closeable import ProcessBound
from rawcuda.core.ordering.streams import resolve_stream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.types.numbers import as_integer
from rawcuda.errors import ArgumentError, BoundsError
from rawcuda.text import counted, describe


class CapturedLaunch(ProcessBound):
    """One kernel launch in a graph. An update affects only the launches of the graph that come after it."""

    def __init__(self, graph: GraphResource, index: int) -> None:
        # The node is looked up at each update, so that this keeps nothing of a closed graph alive.
        self._graph, self._index = graph, index
        arguments = graph.kernel_nodes[index].launch.launcher.arguments
        self.signature: str = arguments.signature
        self._count = len(arguments.slots)

    @property
    def grid(self) -> tuple[int, ...]:
        """The three lengths of the grid."""
        self._graph.acquire_lease()
        return self._graph.kernel_nodes[self._index].config.grid

    @property
    def block(self) -> tuple[int, ...]:
        """The three lengths of a block."""
        self._graph.acquire_lease()
        return self._graph.kernel_nodes[self._index].config.block

    def update(self, *args: object, grid: Dimensions | None = None, block: Dimensions | None = None) -> None:
        """Replace all the arguments, the grid or the block. They are checked as at a launch.

        What is left out stays as it is. If anything is refused, nothing changes.
        """
        graph = self._graph
        if grid is None and block is None:
            try:
                node = graph.kernel_nodes[self._index]
                node.stubs[None](graph, node, args)
                return
            except Exception:
                pass  # The general path runs outside this block, so that its errors are not chained to this.
            self._replace(None, args)
        else:
            config = self._configure(node := self._node(), grid, block)
            with graph.lock:
                if args:
                    self.update(*args)
                graph.changed[node] = None
                node.resize(config)
                if graph.is_exposed:
                    graph.update_executable()

    def update_argument(self, index: int, value: object) -> None:
        """Replace one argument, counting from 0, and keep the others."""
        if type(index) is not int or not 0 <= index < self._count:
            index = self._checked_index(index)
        try:
            node = self._graph.kernel_nodes[self._index]
            node.stubs[index](self._graph, node, (value,))
            return
        except Exception:
            pass
        self._replace(index, (value,))

    def __repr__(self) -> str:
        return f"<CapturedLaunch {self._index}: {self.signature}>"

    def _node(self) -> KernelNode:
        """Return the launch's node. Raises ClosedError, or ArgumentError while the capture lasts."""
        nodes = self._graph.kernel_nodes  # A close() in another thread replaces this list.
        if not self._graph.is_ready:
            self._graph.require_executable()
        return nodes[self._index]

    def _replace(self, index: int | None, values: Sequence[object]) -> None:
        """Replace one argument or, if `index` is None, all of them. This is the general path."""
        graph, node = self._graph, self._node()
        layout, is_strided = node.launch.launcher.arguments, node.launch.is_strided
        with Submission(resolve_stream(graph, None), graph) as job:
            job.resources.clear()
            if index is None:
                arguments = layout.pack(values, job, is_strided).arguments
            else:
                arguments = [layout.pack_one(index, values[0], job, is_strided)]
            job.held = []  # The graph holds these.
        first, data = index or 0, b"".join(each.data + bytes(-len(each.data) % 8) for each in arguments)
        start = layout.slots[first].offset if first else 0
        indices, span = slice(first, first + len(arguments)), slice(start, start + len(data))
        resources = [tuple(each.resources) for each in arguments]
        with graph.lock:
            graph.state.hoarders.add(graph)
            node.set_arguments(
                graph.changed, indices, span, data, resources, arrays_by_index(arguments, first)
            )
            if graph.is_exposed:
                graph.update_executable()
        if index not in node.stubs:
            node.stubs[index] = make_stub(node.launch, indices, span)

    def _configure(self, node: KernelNode, grid: Any, block: Any) -> LaunchConfig:
        """Return the node's configuration with another grid or block, once it has been checked."""
        launcher, old = node.launch.launcher, node.config
        grid, block = old.grid if grid is None else grid, old.block if block is None else block
        options = grid, block, old.shared_bytes, None, old.cooperative, old.cluster
        try:
            config = launcher.limits.configs.get(options)
        except TypeError:  # A list cannot be a key, but it is a valid grid.
            config = None
        config = config or launcher.configure_and_cache(*options)
        assert config
        return config

    def _checked_index(self, index: Any) -> int:
        if (number := as_integer(index)) is None:
            raise ArgumentError(f"an argument's index is an integer, got {describe(index)}")
        if not -self._count <= number < self._count:
            raise BoundsError(
                f"{self.signature} has {counted(self._count, 'argument')}, so none has index {index}"
            )
        return number % self._count
