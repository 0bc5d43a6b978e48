"""Events that are reused, untimed, or shared between processes."""

import json

import pytest

import rawcuda
from tests.support import in_child, in_thread, only_cpu, only_linux, refused, running_child


@pytest.mark.parametrize("timing", [True, False])
@pytest.mark.parametrize("is_shared", [False, True])
def test_an_event_stands_for_its_last_recording(ctx, latch, timing, is_shared):
    event, busy, idle = ctx.create_event(timing=timing), ctx.create_stream(), ctx.create_stream()
    if is_shared:
        assert busy.handle != idle.handle
    assert event.is_done()
    latch.hold(busy)
    assert in_thread(lambda: busy.record(event)) is event
    assert not event.is_done()
    idle.record(event).synchronize(timeout=10)
    assert not busy.is_done()


def test_events_work_in_debug_mode_and_on_the_default_stream(either):
    start, end = either.create_event(), either.create_event()
    with either.wrap_stream(0) as default:
        default.record(start)
    assert either.stream.record(end).milliseconds_since(start) >= 0
    assert either.stream.record().milliseconds_since(start) >= 0


def test_live_events_never_share_a_handle_and_dropped_ones_are_reused(ctx):
    events = [ctx.stream.record() for _ in range(10)]
    handles = {event.handle for event in events}
    assert len(handles) == 10
    events.pop().close()
    del events[5:]
    events += [ctx.stream.record() for _ in range(5)]
    assert {event.handle for event in events} == handles


def test_recording_and_waiting_run_no_free(spy):
    """A free waits for every stream, including other libraries'."""
    with rawcuda.Context.create(driver=spy) as ctx:
        ctx.alloc(1, "i4")
        side = ctx.create_stream()
        side.wait(ctx.stream.record())
        side.wait(ctx.stream)
        side.record(ctx.create_event())
        assert "cuMemFree" not in spy.calls
    assert "cuMemFree" in spy.calls


def test_spare_events_are_bounded_and_go_with_the_context(spy, monkeypatch):
    monkeypatch.setattr("rawcuda.core.ordering.events._MAX_SPARE_EVENTS", 10)

    def existing():
        return spy.calls.count("cuEventCreate") - spy.calls.count("cuEventDestroy")

    with rawcuda.Context.create(driver=spy) as ctx:
        assert len([ctx.stream.record() for _ in range(50)]) == existing()
        event = ctx.stream.record()
        assert existing() <= 10
    assert (event.closed, existing()) == (True, 0)


def test_mistakes_name_the_rule(ctx, other_ctx):
    recorded, closed, closed_stream = ctx.stream.record(), ctx.stream.record(), ctx.create_stream()
    untimed = ctx.stream.record(ctx.create_event(timing=False))
    closed.close()
    closed_stream.close()
    for mistake, kind, message in [
        (lambda: ctx.create_event(timing=True, interprocess=True), ValueError, "cannot time an interprocess"),
        (lambda: untimed.milliseconds_since(recorded), ValueError, "timing=False, does not note the time"),
        (lambda: ctx.create_event().milliseconds_since(recorded), ValueError, "no time until it is recorded"),
        (lambda: ctx.stream.record(3), TypeError, "records an Event from ctx.create_event(), got the int 3"),
        (lambda: other_ctx.stream.record(recorded), ValueError, "belongs to another context"),
        (lambda: ctx.stream.record(closed), rawcuda.ClosedError, "an event was closed"),
        (lambda: closed_stream.record(recorded), rawcuda.ClosedError, "a stream was closed"),
        (closed_stream.record, rawcuda.ClosedError, "a stream was closed"),
        (recorded.ipc_handle, ValueError, "only an event from ctx.create_event(interprocess=True)"),
    ]:
        with refused(kind, message):
            mistake()


@only_linux
def test_another_process_waits_for_an_event_and_records_it(ctx, latch):
    event = ctx.create_event(interprocess=True)
    script = f"""
        import asyncio
        latch = Latch(rawcuda.Context())
        ctx = rawcuda.Context(driver=rawcuda.debug.Debugger(raw.load().driver, leak_report=False))
        event = ctx.open_ipc_event({event.ipc_handle()!r})
        input("opened\\n")
        (stream := ctx.create_stream(non_blocking=True)).wait(event)
        print(event.is_done(), stream.is_done(), event.ipc_handle() == {event.ipc_handle()!r})
        async def main():
            await event
        asyncio.run(main())
        stream.synchronize()
        latch.hold()
        ctx.wrap_stream(rawcuda.Context().stream.handle).record(event)
        input("recorded\\n")
        latch.open()
        event.synchronize()
    """
    with running_child(script) as child:
        assert child.says() == "opened"
        latch.hold()
        ctx.stream.record(event)
        child.go_on()
        assert child.says() == "False False True"
        latch.open()
        assert child.says() == "recorded"
        assert not event.is_done()
        child.go_on()
        event.synchronize(timeout=30)


@only_linux
def test_handles_that_cannot_be_opened(ctx):
    with ctx.create_event(interprocess=True) as event:
        own = event.ipc_handle()
        given = json.loads(own)
        assert given["format"] == 1
        for handle, message in [
            (own, "cannot be opened in the process that made it"),
            (json.dumps(given | {"format": 2}).encode(), "it is in format 2, and this rawcuda reads 1"),
            (json.dumps(given | {"event": "00"}).encode(), "is not what event.ipc_handle() gives"),
            (b'{"format": 1, "handle": "00"}', "it has no field 'event'"),
            (own[:20], "is not what event.ipc_handle() gives"),
            (None, "is not what event.ipc_handle() gives"),
        ]:
            with refused(rawcuda.ArgumentError, message):
                ctx.open_ipc_event(handle)


@only_linux
@only_cpu
def test_the_cpu_driver_notices_that_the_creator_has_ended(ctx):
    """On a GPU, the result is undefined."""
    ended = in_child("print(rawcuda.Context().create_event(interprocess=True).ipc_handle().decode())")
    with refused(rawcuda.CudaError, "can be opened only while its creator"):
        ctx.open_ipc_event(ended.encode())
