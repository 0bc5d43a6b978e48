"""Awaiting events and streams in asyncio."""

import asyncio
import threading

import pytest

import rawcuda
from tests.support import Latch, eventually, in_child, refused

AWAITABLES = {
    "stream": lambda ctx, stream: stream,
    "timed event": lambda ctx, stream: stream.record(),
    "untimed event": lambda ctx, stream: stream.record(ctx.create_event(timing=False)),
}


def waiting_threads():
    return [thread for thread in threading.enumerate() if thread.name == "rawcuda await"]


async def awaiting(awaitable):
    return await awaitable


@pytest.mark.parametrize("kind", AWAITABLES)
def test_the_loop_goes_on_and_nothing_polls(spy, kind):
    async def main(ctx):
        latch.hold(ctx.stream)
        task = asyncio.ensure_future(AWAITABLES[kind](ctx, ctx.stream))
        while "cuEventSynchronize" not in spy.calls:
            await asyncio.sleep(0.001)
        calls = len(spy.calls)
        await asyncio.sleep(0.05)
        assert (task.done(), len(spy.calls)) == (False, calls)
        latch.open()
        await task
        assert ctx.stream.is_done()

    with rawcuda.Context(driver=spy) as ctx, Latch(ctx) as latch:
        asyncio.run(main(ctx))


def test_debug_mode_and_finished_work(either):
    x = either.alloc(1, "i4")

    async def main():
        await either.create_event()
        x.fill(1)
        await either.stream
        x.fill(2)
        await either.stream.record()

    asyncio.run(main())
    assert either.stream.is_done()


def test_events_in_order_share_a_thread_and_none_waits_for_a_later_one(ctx, latch):
    async def main():
        early = ctx.stream.record()
        latch.hold()
        late = [asyncio.ensure_future(ctx.stream.record()) for _ in range(50)]
        await asyncio.sleep(0)
        assert len(waiting_threads()) == 1
        await asyncio.wait_for(early, 30)
        assert not any(task.done() for task in late)
        latch.open()
        await asyncio.gather(*late)

    eventually(lambda: not waiting_threads())
    asyncio.run(main())
    eventually(lambda: not waiting_threads())


@pytest.mark.parametrize("kind", AWAITABLES)
def test_cancelled_waits_and_closed_loops_leave_nothing(ctx, latch, kind, caplog):
    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(AWAITABLES[kind](ctx, ctx.stream), 0.01)

    eventually(lambda: not waiting_threads())
    latch.hold()
    for _ in range(3):
        asyncio.run(give_up())
    assert len(waiting_threads()) == 1
    latch.open()
    asyncio.run(awaiting(ctx.stream))
    eventually(lambda: not waiting_threads())
    assert not caplog.records


def test_an_event_may_be_closed_while_it_is_awaited(ctx, latch):
    async def main():
        latch.hold()
        task = asyncio.ensure_future(event := ctx.stream.record())
        await asyncio.sleep(0)
        event.close()
        assert not task.done()
        latch.open()
        await task
        with refused(rawcuda.ClosedError, "an event was closed"):
            await event

    asyncio.run(main())


def test_a_stream_raises_its_callbacks_error(ctx):
    ctx.stream.call(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(awaiting(ctx.stream))


def test_a_capture_refuses_it(ctx):
    event = ctx.stream.record()
    with ctx.capture():
        for awaitable in (event, ctx.stream):
            with refused(rawcuda.CudaError, "a capture only records work"):
                asyncio.run(awaiting(awaitable))


def test_a_kernel_fault_is_raised(cu):
    script = """
        import asyncio
        latch = Latch(ctx := rawcuda.Context())
        async def main():
            latch.hold()
            once(latch.kernels["store"], 8, 1)
            tasks = [asyncio.ensure_future(each) for each in (ctx.stream.record(), ctx.stream)]
            await asyncio.sleep(0.01)
            latch.open()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
            print(*(error and error.name for error in outcomes))
        asyncio.run(main())
    """
    assert in_child(script).split() == ["CUDA_ERROR_ILLEGAL_ADDRESS"] * 2


def test_the_process_exits_while_work_is_awaited(cu):
    script = """
        import asyncio
        (latch := Latch(ctx := rawcuda.Context())).hold()
        async def main():
            tasks = [asyncio.ensure_future(each) for each in (ctx.stream.record(), ctx.stream)]
            print(len((await asyncio.wait(tasks, timeout=0.05))[1]))
        asyncio.run(main())
    """
    assert in_child(script) == "2\n"
