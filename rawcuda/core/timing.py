"""Measures the device's time for the work that a function queues.

Python takes longer to launch a small kernel than the device takes to run it, so two events around some
launches would measure Python. Each batch of calls is therefore queued behind a kernel that only waits. When
that kernel ends, the whole batch is in the queue, and the device runs it without a gap.
"""

from __future__ import annotations

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from rawcuda import raw
from rawcuda.core.context import BaseContext
from rawcuda.core.loading.jit import JitOptions
from rawcuda.core.module import Module
from rawcuda.core.ordering.streams import StreamLike, is_current
from rawcuda.core.stream import Stream
from rawcuda.core.types.numbers import as_integer
from rawcuda.errors import ArgumentError, CudaError
from rawcuda.ptx.source import Source
from rawcuda.text import describe
from rawcuda.user_code import stack_level_of_user

_WARMUP_SECONDS, _MEASURE_SECONDS, _MIN_BATCHES = 0.025, 0.1, 5
# A batch grows until the cost of its two events is negligible, but it must fit in the driver's launch queue.
_MAX_BATCH_CALLS, _ENOUGH_DEVICE_MS, _ENOUGH_HOST_SECONDS = 128, 0.4, 0.01
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS, _MAX_LATE_BATCHES = 0.005, 0.25, 3
_MIN_WORK_MS = 0.00025  # No kernel or copy is as quick as this.

_DELAY_PTX = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry rawcuda_delay(.param .u64 nanoseconds) {
    .reg .u64 end, now;
    .reg .pred is_early;
    ld.param.u64 end, [nanoseconds];
    mov.u64 now, %globaltimer;
    add.u64 end, end, now;
again:
    mov.u64 now, %globaltimer;
    setp.lt.u64 is_early, now, end;
    @is_early bra again;
    ret;
}
"""


class Measurement(NamedTuple):
    """The device's time for one call of a function, over `runs` calls.

    If `includes_host_time` is true, the device may have waited for Python during the calls.
    """

    median_ms: float
    mean_ms: float
    min_ms: float
    max_ms: float
    runs: int
    includes_host_time: bool


class _Batch(NamedTuple):
    """Some calls that were timed with one pair of events."""

    calls: int
    device_ms: float
    host_seconds: float
    is_late: bool  # The device had started on the batch before all of it was queued.

    @property
    def ms_per_call(self) -> float:
        return self.device_ms / self.calls


def measure(
    function: Callable[[], object], *, stream: StreamLike = None, runs: int | None = None, warmup: bool = True
) -> Measurement:
    """Call `function` repeatedly, and return the device's time for the work that one call queues.

    By default this times `ctx.stream`, the default stream, and PyTorch's and CuPy's current streams. It makes
    `runs` calls, or as many as fit in 0.1 s. With `warmup`, more calls come first that are not timed.
    """
    if not callable(function):
        raise ArgumentError(f"measure takes a function with no parameters, got {describe(function)}")
    if runs is not None and (as_integer(runs) or 0) < 1:
        raise ArgumentError(f"runs takes an integer from 1, or None; got {describe(runs)}")
    with ExitStack() as stack:
        timer = _Timer(function, *_streams_for(stream, stack))
        stack.enter_context(timer.module)
        # Without a warm-up, nothing says how long a call takes, and only `runs` makes a large batch safe.
        calls = timer.warm_up() if warmup else (_MAX_BATCH_CALLS if runs else 1)
        if runs:
            batches = [timer.time_batch(min(calls, left)) for left in range(runs, 0, -calls)]
        else:
            batches, deadline = [], time.monotonic() + _MEASURE_SECONDS
            while len(batches) < _MIN_BATCHES or time.monotonic() < deadline:
                batches.append(timer.time_batch(calls))
    if timer.found_no_work:
        warnings.warn(
            "the function queued no work on the streams that were timed; pass its stream as stream=",
            RuntimeWarning,
            stacklevel=stack_level_of_user(),
        )
    return _summarize(batches)


class _Timer:
    """Times batches of calls on a stream. The work in the `others` is made to lie between its events too."""

    def __init__(self, function: Callable[[], object], stream: Stream, *others: Stream) -> None:
        self._function, self._stream, self._others = function, stream, others
        stream.synchronize()  # During a capture, this raises an error before anything has been queued.
        self.module = Module(stream._context, Source(_DELAY_PTX, "the timer"), JitOptions())
        self._delay = self.module.kernels["rawcuda_delay"].prepare(grid=1, block=1, stream=stream)
        self._host_seconds_per_call: float | None = None
        self._late_batches_left = _MAX_LATE_BATCHES
        self.found_no_work = False

    def warm_up(self) -> int:
        """Call the function until the device is warm, and return how many calls a batch should have."""
        self._function()  # The first call may compile or allocate, so its time says nothing.
        calls, deadline = 1, time.monotonic() + _WARMUP_SECONDS
        while True:
            batch = self.time_batch(calls)
            is_small = batch.device_ms < _ENOUGH_DEVICE_MS and batch.host_seconds < _ENOUGH_HOST_SECONDS
            if is_small and calls < _MAX_BATCH_CALLS:
                calls *= 2
            elif time.monotonic() > deadline:
                return calls

    def time_batch(self, calls: int) -> _Batch:
        stream, function = self._stream, self._function
        for other in self._others:
            stream.wait(other)
        if self._late_batches_left > 0:
            self._delay(int(self._delay_seconds(calls) * 1e9))
        began = time.perf_counter()
        with stream.record() as start:
            for other in self._others:
                other.wait(start)
            for _ in range(calls):
                function()
            for other in self._others:
                stream.wait(other)
            with stream.record() as end:
                is_late = self._late_batches_left <= 0 or start.is_done()
                host_seconds = time.perf_counter() - began
                device_ms = end.milliseconds_since(start)
        self._host_seconds_per_call = host_seconds / calls
        # The events themselves take a microsecond or two, so only a large batch can show that it was empty.
        self.found_no_work |= device_ms < calls * _MIN_WORK_MS
        # No delay is long enough for a function that waits for the device, so a few failures end the delays.
        self._late_batches_left = self._late_batches_left - 1 if is_late else _MAX_LATE_BATCHES
        return _Batch(calls, device_ms, host_seconds, is_late)

    def _delay_seconds(self, calls: int) -> float:
        if self._host_seconds_per_call is None:
            return _FIRST_DELAY_SECONDS
        return min(1.5 * calls * self._host_seconds_per_call + 0.0002, _MAX_DELAY_SECONDS)


def _streams_for(stream: StreamLike, stack: ExitStack) -> list[Stream]:
    """Return the stream that gets the events, and then any others whose work is timed with it."""
    if isinstance(stream, Stream):
        return [stream]
    try:
        ctx = stack.enter_context(BaseContext.current())
    except CudaError as error:
        if error.code != raw.CUDA_ERROR_INVALID_CONTEXT:
            raise
        ctx = stack.enter_context(BaseContext())
    if stream is not None and not is_current(stream):
        return [ctx.wrap_stream(stream)]
    # The default stream is ordered with every blocking stream, and `ctx.stream` is one.
    return [ctx.wrap_stream(handle) for handle in dict.fromkeys([0, *_current_streams_of_libraries()])]


def _current_streams_of_libraries() -> list[int]:
    handles = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        handles.append(torch.cuda.current_stream().cuda_stream)
    if cupy := sys.modules.get("cupy"):
        handles.append(cupy.cuda.get_current_stream().ptr)
    return handles


def _summarize(batches: list[_Batch]) -> Measurement:
    # A few batches are late because the host was interrupted, and they are left out.
    on_time = [batch for batch in batches if not batch.is_late]
    includes_host_time = 2 * len(on_time) < len(batches)
    kept = batches if includes_host_time else on_time
    times = [batch.ms_per_call for batch in kept]
    mean = statistics.fmean(times, [batch.calls for batch in kept])
    runs = sum(batch.calls for batch in batches)
    return Measurement(statistics.median(times), mean, min(times), max(times), runs, includes_host_time)
