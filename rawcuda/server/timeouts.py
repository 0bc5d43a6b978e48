"""Makes a request's `timeout` hold even where the launch call itself blocks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent import futures

from rawcuda.errors import ArgumentError, WaitTimeoutError

# A launch call always gets this long, so that a short timeout does not hide its ArgumentError.
_MIN_LAUNCH_SECONDS = 0.5


class Deadline:
    """The moment at which one request's `timeout` runs out. A timeout of None never does."""

    def __init__(self, timeout: float | None, describe_kernel: Callable[[], str] = str) -> None:
        """`describe_kernel` says which kernel is running, or returns ""."""
        self._describe_kernel = describe_kernel
        if timeout is not None and timeout < 0:
            raise ArgumentError(f"timeout is in seconds, zero or more, or null for no limit; got {timeout}")
        self._timeout = None if timeout is None or timeout >= threading.TIMEOUT_MAX else timeout
        self._start = time.monotonic()

    def seconds_left(self, at_least: float = 0) -> float | None:
        if self._timeout is None:
            return None
        return max(self._start + self._timeout - time.monotonic(), at_least)

    def wait(self, synchronize: Callable[[float | None], None]) -> None:
        """Call a stream's or a context's `synchronize` with the time that is left."""
        try:
            synchronize(self.seconds_left())
        except WaitTimeoutError:
            raise self.error("Its work goes on") from None

    def error(self, outcome: str) -> WaitTimeoutError:
        busy = filter(None, [f"the device is still busy after {self._timeout:g} s", self._describe_kernel()])
        return WaitTimeoutError(f"{': '.join(busy)}. {outcome}")


class LaunchThread:
    """A thread that makes launch calls, so that the server can reply while one of them is blocked.

    A launch blocks when the driver's launch queue is full, and in debug mode until its kernel has ended.
    """

    def __init__(self) -> None:
        self._executor = futures.ThreadPoolExecutor(1)
        self._unfinished: futures.Future[None] | None = None

    def run(self, launch: Callable[[], None], deadline: Deadline) -> None:
        """Make one launch call. The caller must have finished the previous one."""
        self._unfinished = self._executor.submit(launch)
        self.finish(deadline, "Its work goes on, and this launch is part of it")

    def finish(self, deadline: Deadline, outcome: str) -> None:
        """Wait for the last call and raise what it raised, or raise WaitTimeoutError with this outcome."""
        if call := self._unfinished:
            if not futures.wait([call], deadline.seconds_left(_MIN_LAUNCH_SECONDS)).done:
                raise deadline.error(outcome)
            self._unfinished = None
            call.result()
