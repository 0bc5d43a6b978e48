"""Tasks, and the worker that runs them. No task runs until something waits for it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from rawcuda import raw
from rawcuda.cpu import interrupts
from rawcuda.cpu.status import StatusError

# A task runs for this long before other tasks get a turn, and before a poll returns.
_SLICE_SECONDS = 0.04

# Work is a function that returns the steps of a task. A graph calls it once for each launch.
Work: TypeAlias = Callable[[], Iterable[None]]


class Task:
    """One operation in a stream, such as a kernel or a copy. Each item of `steps` performs a part of it."""

    def __init__(self, steps: Iterator[None], dependencies: Iterable[Task]) -> None:
        self.steps = steps
        self.dependencies = [task for task in dependencies if not task.is_done]
        self.done_callbacks: list[Callable[[], object]] = []
        self.is_done: bool = False
        self.was_polled = False
        self.finished_at = 0.0

    def finish(self) -> None:
        """Mark the task as done, and drop any steps that have not run."""
        if isinstance(self.steps, Generator):
            self.steps.close()
        self.is_done, self.dependencies, self.steps = True, [], iter(())
        self.finished_at = time.perf_counter()
        while self.done_callbacks:
            self.done_callbacks.pop()()


def when_done(tasks: list[Task], callback: Callable[[], object]) -> None:
    """Call `callback` as soon as all of some unfinished tasks are done, or now if the list is empty."""
    remaining = len(tasks)

    def count_down() -> None:
        nonlocal remaining
        remaining -= 1
        if not remaining:
            callback()

    for task in tasks:
        task.done_callbacks.append(count_down)
    if not tasks:
        callback()


class Worker:
    """Runs tasks in the thread that waits for them. Callers must hold the driver's lock."""

    def __init__(self, lock: threading.Condition) -> None:
        self._fault: StatusError | None = None
        self._lock = lock
        self._running: Task | None = None

    def raise_if_faulted(self) -> None:
        """Raise the error of the task that faulted, if one has. As on a GPU, such an error is permanent."""
        if self._fault:
            raise StatusError(self._fault.status, self._fault.reason)

    def wait(self, tasks: list[Task]) -> None:
        """Run the tasks, and all that they depend on, to the end."""
        while not self._advance(tasks):
            try:
                self._lock.wait(0.0001)  # This releases the lock, so that other threads can make calls.
                interrupts.deliver()
            except KeyboardInterrupt:
                if self._running:
                    self._running.finish()
                raise

    def poll(self, tasks: list[Task]) -> bool:
        """Return whether the tasks are done. The first poll runs nothing; later ones run a time slice."""
        pending = [task for task in tasks if not task.is_done]
        if pending and all(task.was_polled for task in pending):
            return self._advance(pending)
        for task in pending:
            task.was_polled = True
        return not pending

    def query(self, tasks: list[Task]) -> int:
        """Poll the tasks, and return the status that cuStreamQuery or cuEventQuery gives."""
        return raw.CUDA_SUCCESS if self.poll(tasks) else raw.CUDA_ERROR_NOT_READY

    def run_in_background(self, task: Task) -> None:
        """Run a task although nothing in this process waits for it."""

        def run() -> None:
            with self._lock, contextlib.suppress(StatusError):  # The next call reports a fault.
                self.wait([task])

        threading.Thread(target=run, name="rawcuda CPU driver", daemon=True).start()

    def _advance(self, goals: list[Task]) -> bool:
        """Give a time slice to each runnable task that the goals need. Return whether the goals are done."""
        self.raise_if_faulted()
        started = time.perf_counter()
        needed = _in_dependency_order(goals)
        # Sorting a long backlog takes time too. Running for at least as long keeps the total time linear.
        now = time.perf_counter()
        deadline = now + max(_SLICE_SECONDS, now - started)
        for task in needed:
            if all(dependency.is_done for dependency in task.dependencies):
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
        except BaseException as error:  # This includes Ctrl-C, which stops the kernel where it is.
            task.finish()
            if isinstance(error, StatusError):
                self._fault = StatusError(error.status, error.reason)
            raise
        task.finish()


def _in_dependency_order(goals: list[Task]) -> list[Task]:
    """Return the unfinished goals and all that they depend on, with each task after its dependencies."""
    order, seen = [], set()
    stack = [(task, False) for task in goals]
    while stack:
        task, is_ready = stack.pop()
        if is_ready:
            order.append(task)
        elif not task.is_done and task not in seen:
            seen.add(task)
            stack += [(task, True), *((dependency, False) for dependency in task.dependencies)]
    return order
