"""The resource of a graph, from the start of its capture to its last launch."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain
from typing import Any

from rawcuda import raw
from rawcuda.core.graphs.kernel_node import KernelNode
from rawcuda.core.launch.arguments import Converted
from rawcuda.core.launch.launcher import Launch
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.fast_calls import as_param
from rawcuda.core.lifetime.lease import Keepalive, ReleaseOrder
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.capture import BODY_RULE, Capture, frontier_of
from rawcuda.errors import ArgumentError, ClosedError, CudaError, reworded
from rawcuda.raw.calls import bare, error_for, refusal

_ADVICE = {
    raw.CUDA_ERROR_STREAM_CAPTURE_UNJOINED: "A stream that joined the capture must be waited for in it, "
    "before the capture ends and before any if_ or while_ block begins or ends",
    raw.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED: "Some call in the block waited for the device, or allocated",
}
# The driver allows a green context to be current in only one thread at a time.
_green_context_lock = threading.Lock()


class _Handles:
    """The driver's two objects for a graph. The `CUgraph` is kept, because updates name its nodes."""

    def __init__(self, state: ContextState) -> None:
        self.state, self.graph, self.executable = state, raw.CUgraph(), raw.CUgraphExec()
        # A capture that is cut short inside `if_` or `while_` gives one of these, which their nodes own.
        self.bodies: set[int] = set()

    def destroy(self) -> None:
        with self.state.activated() as cu:
            if self.executable:
                cu.cuGraphExecDestroy(self.executable)
            if self.graph and self.graph.value not in self.bodies:
                cu.cuGraphDestroy(self.graph)


class GraphResource(Capture):
    """A capture, and the graph that it becomes. Hold `lock` to change or launch it.

    An update changes only a `KernelNode`. The next launch tells the driver of all changed nodes, and brings
    the graph's targets up to date, because both cost far less for many nodes at once.
    """

    def __init__(self, context: Resource, stream: int) -> None:
        self.handles = _Handles(context.state)
        self.lock = threading.RLock()  # The driver's graph objects are not thread-safe.
        self.is_ready = False  # The capture has ended, and the graph is not closed.
        self.is_exposed = False  # Other code has the `CUgraphExec`, so updates cannot wait for a launch.
        self.failure = ""  # This says why a capture that is still going on can no longer give a graph.
        self.is_abandoned = False  # The driver has lost the graph, and the stream records into a dummy.
        self.kernel_nodes: list[KernelNode] = []
        self.changed: dict[KernelNode, None] = {}  # The executable graph has yet to be told of these.
        self.green_contexts: set[int] = set()  # The kernels run in these. Zero is the context itself.
        self.conditionals: dict[int, Any] = {}  # This maps each conditional node to its `Conditional`.
        self.flag_tests: set[int] = set()  # These kernel nodes read the flags of the conditional nodes.
        # This has what the graph last saw in each node's `arrays`. The release keeps it.
        self._arrays: dict[int, dict[int, object] | None] = {}
        self._stubs: dict[object, Any] = {}  # This has the `stubs` of each kernel's nodes.
        self._updated: dict[KernelNode, None] = {}  # The `CUgraph` has yet to be told of these.
        self._uses = Counter[Resource]()  # This counts the kernel arguments that point to each target.
        super().__init__(context, stream, self.handles.destroy, needs=self._arrays)

    def require_executable(self) -> raw.CUgraphExec:
        self.acquire_lease()
        if not self.is_ready:
            raise ArgumentError("the graph is still being captured; use it after the `with` block")
        return self.handles.executable

    def require_launchable(self) -> Keepalive:
        """Return what keeps all that the graph uses alive. Raises ClosedError if some of it is closed."""
        if self.changed:
            self._link(self.changed)
        try:
            return self.require_keepalive()
        except ClosedError as error:
            raise ClosedError(f"the graph cannot be launched: {error}") from None

    def add_kernel_node(self, stream: int, launch: Launch, arguments: Sequence[Converted]) -> None:
        cu, context = self.state.cu, raw.CUcontext(self.state.handle)
        if stream != self.stream:
            cu.cuStreamGetCtx(stream, context)
        green_context = 0 if context.value == self.state.handle else context.value or 0
        # The launch is the only node that the stream's next work depends on.
        node = KernelNode(frontier_of(cu, stream).nodes[0].value, green_context, launch, arguments)
        node.stubs = self._stubs.setdefault((launch.launcher, launch.is_strided), {})
        for argument in arguments:
            node.resources.append(tuple(each for each in argument.resources if each not in self.temporaries))
        self._link([node])
        self.add_targets([node.module])
        self.green_contexts.add(green_context)
        self.kernel_nodes.append(node)

    def release_excess(self) -> None:
        """Let go of the arguments that updates have replaced, without waiting for the next launch."""
        if self.changed and self.lock.acquire(blocking=False):
            try:
                self._link(self.changed)
            finally:
                self.lock.release()

    release_unused = release_excess

    def update_executable(self) -> None:
        """Tell the executable graph of the nodes that have changed."""
        if self.changed:
            self._link(self.changed)
            self._send_changes()

    def update_graph(self) -> None:
        """Tell the `CUgraph` of all updates, before it is copied or drawn."""
        self._updated.update(self.changed)
        self._send(self._updated, "cuGraphKernelNodeSetParams")

    def launch(self, stream: int) -> None:
        """Queue the graph's work on a stream that is not being captured. The context must be current."""
        keepalive = self.require_launchable()
        try:
            self._send_changes()
            self.state.cu.cuGraphLaunch(self.handles.executable, stream)
        finally:
            del keepalive  # A traceback would keep it.

    def add_to(self, parent: GraphResource, stream: int) -> None:
        """Add a copy of this graph, as it is now, to a capture. The context must be current."""
        if self.conditionals:
            raise refusal(
                "the driver cannot put a graph that has if_ or while_ inside another graph; "
                "record its work again in this capture",
                raw.CUDA_ERROR_NOT_SUPPORTED,
            )
        if self.unfit_for_body:
            parent.require_outside_body(self.unfit_for_body)
        self.require_launchable()
        cu, frontier = self.state.cu, frontier_of(self.state.cu, stream)
        self.update_graph()
        parent.keep(list(self.targets), [*self.held, *filter(None, self._arrays.values())])
        parent.green_contexts |= self.green_contexts
        node, nodes = raw.CUgraphNode(), frontier.nodes
        cu.cuGraphAddChildGraphNode(node, frontier.graph, nodes, len(nodes), self.handles.graph)
        cu.cuStreamUpdateCaptureDependencies_v11030(stream, node, 1, raw.CU_STREAM_SET_CAPTURE_DEPENDENCIES)

    def finish(self, status: int) -> None:
        """Make the executable graph, given what the last cuStreamEndCapture returned."""
        if self.depth:
            self.failure = "the capture ended inside a block of if_ or while_"
        if self.failure:
            message = f"the graph was discarded, because {self.failure}"
            raise refusal(message, raw.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        self.check_end_of_capture(status)
        with self.activated() as cu:
            try:
                cu.cuGraphInstantiate(self.handles.executable, self.handles.graph, 0)
            except CudaError as error:
                if not (self.conditionals and error.code == raw.CUDA_ERROR_INVALID_VALUE):
                    raise
                raise reworded(error, f"{error}: {BODY_RULE}") from None
        for event in self.timed_events:
            if event.proxy:
                event.capture_id, event.proxy = 0, None
        self.is_ready = True

    def check_end_of_capture(self, status: int) -> None:
        """Raise CudaError for a status of cuStreamEndCapture, unless it is success."""
        if status:
            error = error_for(self.state.cu, "cuStreamEndCapture", (self.stream, None), status)
            raise reworded(error, f"{error}. {_ADVICE[status]}") if status in _ADVICE else error

    def on_close(self) -> None:
        self.is_ready = False
        self.kernel_nodes, self.changed, self._updated, self._uses = [], {}, {}, Counter()
        self.held, self._arrays, self.conditionals, self._stubs = [], {}, {}, {}

    def _link(self, nodes: Collection[KernelNode]) -> None:
        """Keep what some nodes' arguments now need alive, and let go of what they needed before.

        The new things are held first, so Ctrl-C can at worst keep something alive for too long.
        """
        if moved := [node for node in nodes if node.resources != node.linked]:
            uses, new = self._uses, _count([node.resources for node in moved])
            self.add_targets(new.keys() - uses.keys())
            uses.update(new)
            old = _count([node.linked for node in moved])
            for node in moved:
                node.linked = [*node.resources]
            uses.subtract(old)
            for resource in (unused := [resource for resource in old if uses[resource] <= 0]):
                uses.pop(resource, None)
            self.remove_targets(unused)  # A resource's release waits for the launches that are queued.
        held = self._arrays
        if arrays := {node.handle: node.arrays for node in nodes if node.arrays is not held.get(node.handle)}:
            if replaced := list(filter(None, map(held.get, arrays))):
                Resource(self.context, "replaced arguments", order=ReleaseOrder.IN_BACKGROUND, needs=replaced)
            held.update(arrays)

    def _send_changes(self) -> None:
        if self.changed:
            self._updated.update(self.changed)
            self._send(self.changed, "cuGraphExecKernelNodeSetParams", self.handles.executable.value or 0)

    def _send(self, nodes: dict[KernelNode, None], name: str, *executable: int) -> None:
        """Pass each node's parameters to a driver function, and then empty `nodes`."""
        function = partial(self.state.part(_UpdateCalls)[name], *map(as_param, executable))
        with self.activated(*{node.module for node in nodes}) as cu:
            for node in nodes:
                if node.green_context:  # The driver takes the kernel to belong to the current context.
                    with _green_context_lock:
                        cu.cuCtxPushCurrent(node.green_context)
                        try:
                            status = function(*node.params)
                        finally:
                            cu.cuCtxPopCurrent(raw.CUcontext())
                else:
                    status = function(*node.params)
                if status:
                    error = error_for(cu, name, (*executable, node.handle, node.parameters), status)
                    signature = node.launch.launcher.arguments.signature
                    raise reworded(error, f"cannot update {signature} with {node.config}: {error}")
        nodes.clear()


def _count(nodes: list[list[tuple[Resource, ...]]]) -> Counter[Resource]:
    """Count how often each resource occurs among the arguments of some nodes."""
    return Counter(chain.from_iterable(chain.from_iterable(nodes)))


class _UpdateCalls(dict[str, Callable[..., int]]):
    """The bare driver functions that update kernel nodes."""

    def __init__(self, state: ContextState) -> None:
        names = "cuGraphExecKernelNodeSetParams", "cuGraphKernelNodeSetParams"
        super().__init__({name: bare(state.cu, name) for name in names})
