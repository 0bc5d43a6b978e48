"""What a graph keeps while it is being captured, and for as long as it can be launched."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_int, c_size_t, c_uint64
from typing import Any, NamedTuple

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.raw.calls import refusal, succeeds

BODY_RULE = "the block of if_ or while_ can have only kernels, fills, and copies of device or pinned memory"
ENDED_CAPTURE = -1  # In an event, this takes the place of the id of a capture that has ended.


class Frontier(NamedTuple):
    """The graph that a stream is being captured into, and the nodes that its next node will depend on."""

    graph: int
    nodes: Any  # This is a ctypes array of `CUgraphNode`.


class Capture(Resource):
    """A graph's resource. Its targets are the modules and buffers that the graph uses.

    This has what the work in a capture needs. The subclass in `core.graphs` makes and launches the graph.
    """

    noun = "graph"

    def __init__(self, context: Resource, stream: int, destroy: Callable[[], None], needs: object) -> None:
        self.stream = stream  # While the capture lasts, this stands in for the context's own stream.
        # This has host arrays, callbacks, events and the like. They live until the graph is destroyed.
        self.held: list[object] = []
        # The graph owns the memory of these buffers, so it does not need the buffers to stay open.
        self.temporaries = weakref.WeakSet[Resource]()
        self.free_blocks: dict[object, Any] = {}  # Dropped temporaries leave their memory here.
        self.events: list[Any] = []  # Other streams can join the capture by these `EventResource` objects.
        self.timed_events: list[Any] = []  # The graph records these at each launch.
        self.depth = 0  # This counts the `if_` and `while_` blocks that are open.
        self.unfit_for_body = ""  # This names the first work in the graph that such a block cannot have.
        super().__init__(context, "a graph", destroy, needs=(self.held, needs))

    def keep(self, resources: Iterable[Resource], held: Iterable[object]) -> None:
        """Keep what some captured work uses alive for as long as the graph."""
        self.add_targets(resource for resource in resources if resource not in self.temporaries)
        self.held.extend(held)

    def add_kernel_node(self, stream: int, launch: Any, arguments: Sequence[Any]) -> None:
        """Note the `Launch` that was just captured on a stream, and its `Converted` arguments."""
        raise NotImplementedError

    def end_ordering_by_events(self) -> None:
        """Note that the driver's capture is ending, so no stream can wait for its events any more."""
        while self.events:
            if (event := self.events.pop()).capture_id:
                event.capture_id = ENDED_CAPTURE

    def require_outside_body(self, what: str) -> None:
        """Note work that the driver does not allow in a conditional node. Raises CudaError inside one."""
        if self.depth:
            raise refusal(
                f"{BODY_RULE}, so it cannot have {what}",
                raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            )
        self.unfit_for_body = self.unfit_for_body or what


def capture_of_this_thread(state: ContextState) -> Capture | None:
    """Return the capture that this thread has begun with `ctx.capture()`, if there is one."""
    captures: dict[int, Capture] = state.streams.captures
    return captures.get(threading.get_ident()) if captures else None


def capture_id(cu: raw.Api, stream: int) -> int:
    """Return a number that identifies the capture that a stream is part of, or 0 if it is part of none."""
    status, number = c_int(), c_uint64()
    implicit = [raw.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT]  # The default stream never joins a capture.
    succeeds(cu, "cuStreamGetCaptureInfo_v11030", stream, status, number, None, None, None, unless=implicit)
    return number.value + 1 if status.value else 0


def frontier_of(cu: raw.Api, stream: int) -> Frontier:
    """Return where a stream is in its capture. Raises CudaError if the capture was invalidated."""
    status, graph, nodes, count = c_int(), raw.CUgraph(), POINTER(raw.CUgraphNode)(), c_size_t()
    cu.cuStreamGetCaptureInfo_v11030(stream, status, None, graph, nodes, count)
    if status.value != raw.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise refusal(
            "the capture was invalidated by a call that waited for the device, or allocated",
            raw.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
        )
    return Frontier(graph.value or 0, (raw.CUgraphNode * count.value)(*nodes[: count.value]))
