"""A context and its streams. A stream either queues work as tasks, or records it in a capture."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import NoReturn

from rawcuda import raw
from rawcuda.cpu.graph import Graph, Node
from rawcuda.cpu.heap import Heap
from rawcuda.cpu.memory import AddressSpace
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.work import Task, Work, Worker

# As on a GPU, a full queue makes the caller wait.
_MAX_QUEUED_TASKS = 1024


class Context:
    """What a CUcontext handle refers to. After a reset, a primary context's handle refers to a new one."""

    def __init__(
        self,
        handle: int,
        context_id: int,
        device: int,
        multiprocessors: int,
        flags: int,
        space: AddressSpace,
        worker: Worker,
    ) -> None:
        self.handle = handle
        self.id = context_id
        self.device = device
        self.multiprocessors = multiprocessors
        self.flags = flags
        self.space = space
        self.worker = worker
        self.is_destroyed = False
        self.reachable_devices: set[int | None] = {device, None}
        self.owned_handles: set[int] = set()
        self.texel_objects: dict[int, object] = {}  # This maps handles to textures and surfaces.
        self.syscalls_used: set[str] = set()
        self.conditions: dict[int, int] = {}  # This has the value of each conditional handle of a graph.
        self.limits = {
            raw.CU_LIMIT_STACK_SIZE: 1024,
            raw.CU_LIMIT_PRINTF_FIFO_SIZE: 1 << 20,
            raw.CU_LIMIT_MALLOC_HEAP_SIZE: 8 << 20,
        }
        self.running_kernels: list[Callable[[], str]] = []
        self.default_stream = Stream(self, is_blocking=True)
        self.capturing_streams: dict[Stream, Capture] = {}
        # These map streams to their last tasks. They leave out idle streams, so that those cost no time.
        # A plain dict would not do, because iterating over one also walks its deleted entries.
        self.last_tasks: OrderedDict[Stream, Task] = OrderedDict()
        # This has only the blocking streams whose work the default stream does not wait for already.
        self.last_blocking_tasks: OrderedDict[Stream, Task] = OrderedDict()

    @cached_property
    def heap(self) -> Heap:
        return Heap(self.space, self.device, self.limits[raw.CU_LIMIT_MALLOC_HEAP_SIZE], self)

    @property
    def stack_bytes(self) -> int:
        return self.limits[raw.CU_LIMIT_STACK_SIZE]

    def wait_for_all_streams(self) -> None:
        """Run all queued work, even that of destroyed streams. Captured work does not run."""
        self.worker.wait(list(self.last_tasks.values()))

    def blocking_captures(self) -> list[Capture]:
        """Return the captures that would be invalidated by any use of the default stream."""
        return [capture for stream, capture in self.capturing_streams.items() if stream.is_blocking]

    def destroy(self) -> None:
        """Drop the queued work and the heap."""
        self.is_destroyed = True
        for stream in list(self.last_tasks):
            stream.drop_queued_work()
        vars(self).pop("heap", None)


class Stream:
    """What a CUstream handle refers to: a queue of tasks that run in order."""

    def __init__(self, context: Context, *, is_blocking: bool, priority: int = 0) -> None:
        self.context = context
        self.is_blocking = is_blocking
        self.priority = priority
        self._queue: deque[Task] = deque()

    @property
    def is_default(self) -> bool:
        return self is self.context.default_stream

    @property
    def capture(self) -> Capture | None:
        return self.context.capturing_streams.get(self)

    def last_task(self) -> list[Task]:
        """Return a list with the last unfinished task, or an empty list if the stream is idle."""
        return [self._queue[-1]] if self._queue else []

    def predecessors(self) -> list[Task]:
        """Return the tasks that new work follows. The default and blocking streams wait for each other."""
        if self.is_default:
            return [*self.last_task(), *self.context.last_blocking_tasks.values()]
        return self.last_task() + (self.context.default_stream.last_task() if self.is_blocking else [])

    def require_not_capturing(self) -> None:
        """Refuse a call that cannot be captured, and invalidate the captures that it would involve."""
        if self.capture:
            reason = "this call is not permitted on a stream that is capturing"
            invalidate_and_raise([self.capture], raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, reason)
        if self.is_default and (captures := self.context.blocking_captures()):
            reason = "the default stream cannot be used while a blocking stream is capturing"
            invalidate_and_raise(captures, raw.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, reason)

    def submit(self, steps: Iterable[None] = (), *, after: Iterable[Task] = ()) -> Task:
        """Queue a task, which also waits for the tasks in `after`. The stream must not be capturing."""
        context = self.context
        if len(self._queue) >= _MAX_QUEUED_TASKS:
            context.worker.wait([self._queue[_MAX_QUEUED_TASKS // 2]])
        self.require_not_capturing()
        task = Task(iter(steps), [*self.predecessors(), *after])
        task.done_callbacks.append(self._forget_finished_tasks)
        self._queue.append(task)
        context.last_tasks[self] = task
        if self.is_default:
            context.last_blocking_tasks.clear()
        elif self.is_blocking:
            context.last_blocking_tasks[self] = task
        return task

    def enqueue(self, work: Work, node_type: int = raw.CU_GRAPH_NODE_TYPE_KERNEL) -> None:
        """Queue work or, if the stream is capturing, record it as a node of the given type."""
        if self.capture:
            self.capture.record(self, Node(node_type, work))
        else:
            self.submit(work())

    def enqueue_action(
        self, action: Callable[[], object], node_type: int = raw.CU_GRAPH_NODE_TYPE_MEMCPY
    ) -> None:
        """Enqueue a function as work that has a single step."""

        def steps() -> Iterator[None]:
            action()
            yield

        self.enqueue(steps, node_type)

    def drop_queued_work(self) -> None:
        for task in list(self._queue):
            task.finish()

    def _forget_finished_tasks(self) -> None:
        while self._queue and self._queue[0].is_done:
            self._queue.popleft()
        if not self._queue:
            self.context.last_tasks.pop(self, None)
            self.context.last_blocking_tasks.pop(self, None)


class Capture:
    """The work that streams record between cuStreamBeginCapture on `origin` and cuStreamEndCapture."""

    def __init__(self, capture_id: int, mode: int, origin: Stream, graph: Graph) -> None:
        self.id = capture_id
        self.mode = mode
        self.origin = origin
        self.graph = graph
        # This maps each stream of the capture to the nodes that its next node will depend on.
        self.dependencies: dict[Stream, list[Node]] = {}
        # cuStreamGetCaptureInfo returns pointers into these arrays.
        self.reported: dict[Stream, object] = {}
        self.invalidated_by: str | None = None
        self._first_node = len(graph.nodes)
        self.join(origin, [])

    @property
    def is_active(self) -> bool:
        return self.origin.capture is self

    @property
    def is_joined(self) -> bool:
        """Whether the stream that began the capture has waited for all the nodes that were recorded."""
        recorded = self.graph.nodes[self._first_node :]
        awaited = {dependency for node in recorded for dependency in node.dependencies}
        return awaited.union(self.dependencies[self.origin]).issuperset(recorded)

    def join(self, stream: Stream, nodes: list[Node]) -> None:
        """Make a stream a part of this capture, and make its next node depend on some more nodes."""
        self.dependencies[stream] = list(dict.fromkeys([*self.dependencies.get(stream, ()), *nodes]))
        stream.context.capturing_streams[stream] = self

    def release_streams(self) -> None:
        """Let all the streams of this capture queue work again."""
        for stream in self.dependencies:
            stream.context.capturing_streams.pop(stream, None)

    def record(self, stream: Stream, node: Node) -> None:
        self.require_valid()
        node.dependencies, self.dependencies[stream] = self.dependencies[stream], [node]
        self.graph.nodes.append(node)

    def invalidate(self, reason: str) -> None:
        """Make all further recording fail, and cuStreamEndCapture too. Their errors give the first reason."""
        self.invalidated_by = self.invalidated_by or reason

    def require_valid(self) -> None:
        reason = f"an earlier call invalidated the capture: {self.invalidated_by}"
        require(not self.invalidated_by, reason, raw.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)


def invalidate_and_raise(captures: Collection[Capture], status: int, reason: str) -> NoReturn:
    for capture in captures:
        capture.invalidate(reason)
    raise StatusError(status, reason)
