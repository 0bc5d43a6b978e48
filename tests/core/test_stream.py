import threading

import numpy as np
import pytest

import rawcuda
from tests.support import once, refused


def test_waits_time_out_and_the_work_goes_on(ctx, latch):
    stream = ctx.create_stream()
    latch.hold(stream)
    event = stream.record()
    for waiter in (ctx, stream, event):
        with refused(TimeoutError, "the device is still busy after 0.01 s"):
            waiter.synchronize(timeout=0.01)
    assert (stream.is_done(), event.is_done(), ctx.stream.is_done()) == (False, False, True)
    latch.open()
    event.synchronize()
    stream.synchronize()
    assert (stream.is_done(), event.is_done()) == (True, True)


@pytest.mark.parametrize("through_event", [False, True])
def test_a_stream_waits_for_another(ctx, latch, through_event):
    first, second = ctx.create_stream(), ctx.create_stream(non_blocking=True, priority=-1)
    middle, out = ctx.upload(np.int32([0])), ctx.upload(np.int32([0]))
    latch.hold(first)
    middle.fill(3, stream=first)
    second.wait(first.record() if through_event else first)
    out.copy_from(middle, stream=second)
    assert not second.is_done()
    latch.open()
    assert out.download() == 3


@pytest.mark.parametrize("closed_first", [False, True])
def test_reads_and_writes_see_earlier_work_on_any_stream(ctx, latch, closed_first):
    value, seen = ctx.upload(np.int32([1])), ctx.upload(np.int32([0]))
    stream = ctx.create_stream(non_blocking=True)
    latch.hold(stream)
    once(latch.kernels["copy"], seen, value, stream=stream)
    if closed_first:
        del stream
    (timer := threading.Timer(0.05, latch.open)).start()
    value.write([2])
    timer.join()
    assert (seen.download(), value.download()) == (1, 2)


def test_events_time_the_device(ctx, latch):
    start = ctx.stream.record()
    latch.hold()
    end = ctx.stream.record()
    latch.open()
    assert end.milliseconds_since(start) > 0


def test_the_contexts_own_stream_cannot_be_closed(ctx):
    ctx.stream.close()
    assert ctx.stream.is_done()


def test_wrong_streams_and_events(ctx, other_ctx):
    buffer, closed = ctx.alloc(1, np.int8), ctx.create_stream()
    closed.close()
    for call, kind, message in [
        (lambda: buffer.fill(0, stream=0), TypeError, "got the int 0; ctx.wrap_stream takes a bare handle"),
        (lambda: buffer.fill(0, stream=other_ctx.stream), ValueError, "belongs to another context"),
        (lambda: buffer.fill(0, stream=closed), rawcuda.ClosedError, "a stream was closed"),
        (lambda: ctx.stream.wait(buffer), TypeError, "a stream waits for an Event or a Stream, got a Buffer"),
        (lambda: ctx.synchronize(-1), ValueError, "timeout is in seconds"),
        (
            lambda: ctx.stream.record().milliseconds_since(other_ctx.stream.record()),
            ValueError,
            "no common clock",
        ),
    ]:
        with refused(kind, message):
            call()
