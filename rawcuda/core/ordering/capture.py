"""What a graph keeps while it is being captured, and for as long as it can be launched."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int, c_size_t, c_uint64
from dataclasses import dataclass
from typing import Any

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.lease import ReleaseOrder
from rawcuda.core.lifetime.resource import Resource
from rawcuda.raw.calls import succeeds


@dataclass
class KernelNode:
    """One kernel launch in a graph, with what its present arguments need to stay alive."""

    handle: int
    launch: Any  # This is the `Launch` that was captured, which a higher layer defines.
    resources: Sequence[Resource]
    arrays: list[object]  # The capture's `held` has this list too, so it is changed in place.


class Capture(Resource):
    """A graph's resource. Its targets are the modules and buffers that the graph uses."""

    noun = "graph"

    def __init__(self, context: Resource, stream: int, destroy: Callable[[], None]) -> None:
        self.stream = stream  # While the capture lasts, this stands in for the context's own stream.
        self.kernel_nodes: list[KernelNode] = []
        # This has host arrays, callbacks and other libraries' arrays. The release keeps it until the graph is
        # destroyed.
        self.held: list[object] = []
        self.lock = threading.RLock()  # The driver's graph objects are not thread-safe.
        super().__init__(context, "a graph", destroy, needs=self.held)

    def add_kernel_node(
        self, stream: int, launch: object, resources: Sequence[Resource], arrays: Sequence[object]
    ) -> None:
        """Note the launch that was just captured.

        It is the only node that the stream's next work depends on.
        """
        last = POINTER(raw.CUgraphNode)()
        self.state.cu.cuStreamGetCaptureInfo_v11030(stream, c_int(), None, None, last, c_size_t())
        self.kernel_nodes.append(node := KernelNode(last[0].value or 0, launch, resources, list(arrays)))
        self.held.append(node.arrays)
        self.add_targets(resources)

    def replace_arguments(
        self, node: KernelNode, resources: Sequence[Resource], arrays: Sequence[object]
    ) -> None:
        """Keep a node's new arguments alive, and let go of its old ones once the runs that are queued are
        done.
        """
        self.add_targets(resources)
        self.remove_targets(node.resources)
        if node.arrays:
            Resource(
                self.context, "replaced arguments", order=ReleaseOrder.IN_BACKGROUND, needs=node.arrays.copy()
            )
        node.resources, node.arrays[:] = resources, arrays

    def on_close(self) -> None:
        self.kernel_nodes, self.held = [], []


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
