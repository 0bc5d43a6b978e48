"""Conditions and loops that the device decides.

A conditional node has a graph of its own, its *body*. To record a body, the capture of the graph's stream is
ended, begun again into the body, and afterwards begun again behind the node. The stream stays the same
throughout, so the work of a library that was given it goes into the body too.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from rawcuda import raw
from rawcuda.core.buffer import Buffer, as_buffer_if_foreign
from rawcuda.core.graphs.library_pools import private_pools
from rawcuda.core.graphs.resource import GraphResource
from rawcuda.core.kernel import Kernel
from rawcuda.core.loading.image import identify, read_source
from rawcuda.core.loading.jit import JitOptions
from rawcuda.core.module import Module
from rawcuda.core.ordering.capture import capture_of_this_thread, frontier_of
from rawcuda.core.types.numbers import error_prefix
from rawcuda.errors import ArgumentError, DriverError
from rawcuda.shipped import ptx_path
from rawcuda.text import describe

_MIN_VERSION = (12, 4)
_MODE = raw.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class Conditional(NamedTuple):
    """What the driver does not tell about a conditional node."""

    keyword: str  # This is "if_" or "while_".
    flag: str  # This names the flag's buffer.
    body: int
    kernel: Kernel  # This sets the node's condition from the flag.


@contextmanager
def conditional_block(graph: GraphResource, keyword: str, flag: object) -> Iterator[None]:
    """Record the work of a `with` block as the body of a conditional node."""
    buffer, is_loop = _checked_flag(graph, keyword, flag), keyword == "while_"
    known = next(iter(graph.conditionals.values()), None)
    kernel, outer_blocks = known.kernel if known else _load_kernel(graph), graph.free_blocks
    try:
        with graph.activated() as cu:
            parent, condition = frontier_of(cu, graph.stream).graph, raw.CUgraphConditionalHandle()
            cu.cuGraphConditionalHandleCreate(condition, parent, graph.state.handle, 0, 0)
            _record_test(graph, kernel, condition.value, buffer)
            dependencies = frontier_of(cu, graph.stream).nodes
            _end_capture(graph)
            node, body = _add_node(graph, parent, dependencies, condition.value, is_loop)
            graph.conditionals[node.value or 0] = Conditional(keyword, buffer._label, body, kernel)
            cu.cuStreamBeginCaptureToGraph(graph.stream, body, None, None, 0, _MODE)
        # A loop's next round may read a buffer from outside it, even though the program has dropped that
        # buffer. So the body must not reuse such memory.
        graph.depth, graph.free_blocks = graph.depth + 1, {}
        try:
            with private_pools(graph) if is_loop else nullcontext():
                yield
            if is_loop and not graph.failure:
                _record_test(graph, kernel, condition.value, buffer)
        finally:
            graph.depth, graph.free_blocks = graph.depth - 1, outer_blocks
            if _can_go_on(graph):
                with graph.activated() as cu:
                    _end_capture(graph)
                    cu.cuStreamBeginCaptureToGraph(graph.stream, parent, node, None, 1, _MODE)
    except BaseException as error:
        _discard(graph, f"{type(error).__name__} was raised in a block of {keyword}")
        raise


def _checked_flag(graph: GraphResource, keyword: str, flag: object) -> Buffer:
    graph.acquire_lease()
    cu = graph.state.cu
    if capture_of_this_thread(graph.state) is not graph:
        raise ArgumentError(
            f"{keyword} works only inside this graph's `with ctx.capture()` block, on its thread"
        )
    if cu.version < _MIN_VERSION or not cu.supports("cuGraphConditionalHandleCreate"):
        raise DriverError(
            f"{keyword} needs conditional nodes, and so a driver for CUDA 12.4 or later; "
            f"{cu.driver.location} is for CUDA {cu.version[0]}.{cu.version[1]}"
        )
    with error_prefix(keyword):
        buffer = as_buffer_if_foreign(graph.context, flag)
        if isinstance(buffer, Buffer):
            buffer._check_context(graph.state)
    if not isinstance(buffer, Buffer):
        raise ArgumentError(
            f"{keyword} takes a buffer, which the device reads at each launch; got {describe(flag)}"
        )
    if buffer.size != 1 or buffer.dtype.kind not in "iub":
        raise ArgumentError(f"the flag of {keyword} must be one integer or bool, got {buffer._label}")
    return buffer


def _load_kernel(graph: GraphResource) -> Kernel:
    image = identify(*read_source(ptx_path("condition")))
    return Module(graph.context, image, JitOptions()).kernels["set_condition"]


def _record_test(graph: GraphResource, kernel: Kernel, condition: int, flag: Buffer) -> None:
    """Record the kernel that reads the flag. It is not one of the launches that the user can update."""
    kernel.launch(condition, flag, flag.nbytes, grid=1, block=1)
    graph.flag_tests.add(graph.kernel_nodes.pop().handle)


def _add_node(
    graph: GraphResource, parent: int, dependencies: Any, condition: int, is_loop: bool
) -> tuple[raw.CUgraphNode, int]:
    """Add a conditional node to a graph that is not being captured. Return it and its empty body."""
    parameters, node = raw.CUgraphNodeParams(raw.CU_GRAPH_NODE_TYPE_CONDITIONAL), raw.CUgraphNode()
    node_type = raw.CU_GRAPH_COND_TYPE_WHILE if is_loop else raw.CU_GRAPH_COND_TYPE_IF
    parameters.conditional = raw.CUDA_CONDITIONAL_NODE_PARAMS(
        condition, node_type, 1, None, graph.state.handle
    )
    graph.state.cu.cuGraphAddNode_v12020(node, parent, dependencies, len(dependencies), parameters)
    graph.handles.bodies.add(body := parameters.conditional.phGraph_out[0].value)
    return node, body


def _can_go_on(graph: GraphResource) -> bool:
    return capture_of_this_thread(graph.state) is graph and not (graph.is_abandoned or graph.closed_reason)


def _end_capture(graph: GraphResource) -> None:
    graph.end_ordering_by_events()
    graph.check_end_of_capture(graph.state.cu.unchecked.cuStreamEndCapture(graph.stream, raw.CUgraph()))


def _discard(graph: GraphResource, reason: str) -> None:
    """Have the capture fail when it ends. Until then, work must still be recorded rather than run."""
    graph.failure = graph.failure or reason
    if _can_go_on(graph):
        with graph.activated() as cu:
            if not graph.state.calls.is_capturing(graph.stream):
                # When cuStreamEndCapture fails it frees the graph, even a body that a node still points to.
                # Destroying the outer graph would then free that twice, so it is never touched again.
                graph.is_abandoned = True
                cu.cuStreamBeginCapture(graph.stream, _MODE)
