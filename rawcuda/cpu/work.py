"""Streams, and the work in them. Nothing runs until something waits for it."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from rawcuda import raw
from rawcuda.cpu import interrupts
from rawcuda.cpu.status import StatusError

if TYPE_CHECKING:
    from rawcuda.cpu.system import Context

# How long one task runs before others get a turn, and before a poll returns.
_SLICE_SECONDS = 0.04
# As on a GPU, a full queue makes the caller wait.
_QUEUE_LENGTH = 1024


class Task:
    def __init__(self, steps: Iterator[None], after: Iterable[Task | None]) -> None:
        self.steps = steps
        self.after = [task for task in after if task and not task.is_done]
        self.is_done: bool = False
        self.was_polled = False
        self.finished_at = 0.0

    def finish(self) -> None:
        if isinstance(self.steps, Generator):
            self.steps.close()
        self.is_done, self.after, self.steps = True, [], iter(())
        self.finished_at = time.perf_counter()


Work: TypeAlias = Callable[[], Iterable[None]]  # gives its steps, as often as a graph asks


@dataclass(eq=False)
class Capture:
    """Work in the order in which it was captured, which suits any dependencies that it has."""

    origin: Stream
    nodes: list[Work] = field(default_factory=list)
    unjoined: set[Stream] = field(default_factory=set)
    is_spoiled: bool = False


class Stream:
    def __init__(self, context: Context, *, is_blocking: bool, priority: int = 0) -> None:
        self.context = context
        self.is_blocking = is_blocking
        self.priority = priority
        self.is_destroyed = False
        self.capture: Capture | None = None
        self._queue: deque[Task] = deque()

    @property
    def queue(self) -> deque[Task]:
        while self._queue and self._queue[0].is_done:
            self._queue.popleft()
        return self._queue

    def tails(self) -> list[Task]:
        """What new work comes after. The default stream and the blocking ones wait for each other."""
        self.refuse_if_captured()
        default = self.context.default_stream
        if self is default:
            others = [stream for stream in self.context.streams if stream.is_blocking]
        else:
            others = [default] if self.is_blocking else []
        return [stream.queue[-1] for stream in (self, *others) if stream.queue]

    def refuse_if_captured(self) -> None:
        if self.capture:
            self.capture.is_spoiled = True
            raise StatusError(raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream is being captured")

    def abandon(self) -> None:
        for task in self._queue:
            task.finish()


class Worker:
    """Runs tasks in the thread that waits for them. The caller holds the lock."""

    def __init__(self, lock: threading.Condition) -> None:
        self.fault: StatusError | None = None
        self._lock = lock
        self._running: Task | None = None

    def check(self) -> None:
        if self.fault:
            raise StatusError(self.fault.status, self.fault.reason)

    def submit(self, stream: Stream, steps: Iterable[None] = (), *, after: Task | None = None) -> Task:
        if len(stream.queue) >= _QUEUE_LENGTH:
            self.wait([stream.queue[_QUEUE_LENGTH // 2]])
        stream.queue.append(task := Task(iter(steps), [*stream.tails(), after]))
        return task

    def queue(self, stream: Stream, work: Work) -> None:
        if stream.capture:
            stream.capture.nodes.append(work)
            stream.capture.unjoined.add(stream)
        else:
            self.submit(stream, work())

    def submit_action(self, stream: Stream, action: Callable[[], object]) -> None:
        def steps() -> Iterator[None]:
            action()
            yield

        self.queue(stream, steps)

    def wait(self, goals: list[Task]) -> None:
        while not self._advance(goals):
            try:
                self._lock.wait(0.0001)  # lets other threads make calls
                interrupts.deliver()
            except KeyboardInterrupt:
                if self._running:
                    self._running.finish()
                raise

    def poll(self, goals: list[Task]) -> bool:
        """Whether all are done. Asking once starts nothing, but asking again counts as waiting."""
        pending = [task for task in goals if not task.is_done]
        if pending and all(task.was_polled for task in pending):
            return self._advance(pending)
        for task in pending:
            task.was_polled = True
        return not pending

    def _advance(self, goals: list[Task]) -> bool:
        """Give a slice to each task that the goals need and that can run. True once all are done."""
        self.check()
        deadline = time.perf_counter() + _SLICE_SECONDS
        for task in _needed(goals):
            if all(earlier.is_done for earlier in task.after):
                self._run_slice(task)
                if task.is_done and time.perf_counter() > deadline:
                    break
        return all(task.is_done for task in goals)

    def _run_slice(self, task: Task) -> None:
        self._running, deadline = task, time.perf_counter() + _SLICE_SECONDS
        try:
            with np.errstate(all="ignore"):
                for _ in task.steps:
                    interrupts.deliver()
                    if time.perf_counter() > deadline:
                        return
        except BaseException as error:  # Ctrl-C too, which stops the kernel where it is
            task.finish()
            if isinstance(error, StatusError):
                self.fault = StatusError(error.status, error.reason)
            raise
        task.finish()


def _needed(goals: list[Task]) -> list[Task]:
    """The unfinished tasks that the goals depend on, each after its own."""
    order, seen = [], set()
    stack = [(task, False) for task in goals]
    while stack:
        task, is_ready = stack.pop()
        if is_ready:
            order.append(task)
        elif not task.is_done and task not in seen:
            seen.add(task)
            stack += [(task, True), *((earlier, False) for earlier in task.after)]
    return order
