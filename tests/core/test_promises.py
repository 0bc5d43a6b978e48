"""The manual promises that stale addresses are reported, refusals do nothing and Ctrl-C corrupts nothing."""

import gc
import itertools
import sys
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import rawcuda
from rawcuda.cpu import CpuDriver
from tests.core.stand_ins import ByInterface
from tests.support import HEADER, ROOT, ctrl_c_can_land, load, needs_prompt_frees, once, refused

ONES = np.ones(32, np.float32)
POINTERS = f"{HEADER}.visible .global .align 8 .u64 p;\n.visible .entry nothing() {{ ret; }}".encode()

NEW_BUFFERS = {
    "upload": lambda ctx: ctx.upload(ONES),
    "upload of a list": lambda ctx: ctx.upload([1] * 32, np.float32),
    "alloc": lambda ctx: ctx.alloc(32, np.float32),
    "zeros": lambda ctx: ctx.zeros(32, np.float32),
}


@pytest.mark.parametrize("make", NEW_BUFFERS.values(), ids=NEW_BUFFERS)
@pytest.mark.parametrize("is_closed", [False, True], ids=["dropped", "closed"])
def test_the_cpu_driver_never_gives_an_address_out_again(make, is_closed):
    ctx = rawcuda.Context(driver=CpuDriver())
    old, scale = make(ctx), ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"]
    address = old._address  # The public property would stop the block from being reused.
    ctx.synchronize()
    if is_closed:
        old.close()
    del old
    new = make(ctx)
    once(scale, address, 2, 1)
    assert new.address != address
    with refused(rawcuda.CudaError, "which was freed"):
        ctx.synchronize()


# Driver functions with these prefixes queue work, or make or change something.
ACTIONS = (
    "cuMemcpy",
    "cuMemset",
    "cuMemAlloc",
    "cuMemFree",
    "cuMemHost",
    "cuMemPrefetch",
    "cuLaunch",
    "cuCtxSetL",
)

MISTAKES = [
    "ctx.alloc(-1, 'f4')",
    "ctx.alloc(4, object)",
    "ctx.alloc(4, 'f4', pitched=True)",
    "ctx.alloc((2**40, 2**40), 'f4')",
    "ctx.alloc_managed(4, 'f4', order='K')",
    "ctx.pinned(1.5, 'f4')",
    "ctx.zeros(4, 'f4', stream='side')",
    "ctx.zeros(4, 'f4', stream=other_ctx.stream)",
    "ctx.upload(ONES, pitched=True)",
    "ctx.upload(ONES, order='K')",
    "ctx.upload([1, 2, 2**40], 'i4')",
    "ctx.register(ONES[::2])",
    "ctx.adopt(x.address, 32, 'f4')",
    "ctx.as_buffer(ByInterface(x), stream=7)",
    "ctx.synchronize(timeout=-1)",
    "ctx.limits.__setitem__('stack_size', -1)",
    "ctx.limits.__setitem__('stack_size', 1.5)",
    "x.write(ONES[1:])",
    "x.write(ONES, stream=7)",
    "x.write([1] * 31 + [1e99])",
    "x.write_async(ONES.astype('f8'))",
    "x.download(ONES[1:].copy())",
    "x.download(stream='side')",
    "x.download_async(np.ones(64, 'f4')[::2])",
    "x.fill('one')",
    "x.fill(0, stream=other_ctx.stream)",
    "x.copy(stream='side')",
    "x.copy_from(x[1:])",
    "x.copy_from(ByInterface(x.view('i4')))",
    "x.prefetch()",
    "x.__setitem__(slice(2), [1, 2, 3])",
    "once(scale, x, 2, 1.5)",
    "once(scale, ByInterface(x), 2, 2**70)",
    "once(scale, x, 2, 32, block=2048)",
    "once(scale, x, 2, 32, stream='side')",
    "pointer.point_to(x[::2])",
    "pointer.point_to(x, offset=4)",
    "pointer.write(ONES)",
]


def test_an_argument_error_means_that_nothing_was_done(spy, other_ctx):
    with rawcuda.Context(driver=spy) as ctx:
        names = {"ctx": ctx, "other_ctx": other_ctx, "x": ctx.upload(ONES)}
        names |= {"scale": ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"]}
        names |= {"pointer": ctx.load(POINTERS).globals["p"]}
        done = {}
        for mistake in MISTAKES:
            spy.calls.clear()
            with refused(rawcuda.ArgumentError, ""):
                eval(mistake, globals(), names)
            done[mistake] = [call for call in spy.calls if call.startswith(ACTIONS)]
        assert {mistake: calls for mistake, calls in done.items() if calls} == {}


@contextmanager
def ctrl_c_at(moment):
    """Raise KeyboardInterrupt at the core's nth call or return from C, which is where a real one can land.

    This yields a list, which is not empty afterwards if the block got that far.
    """
    moments, interrupted = itertools.count(1), []

    def interrupt(frame, event, argument):
        is_generator = frame.f_code.co_flags & 0x20  # Raising as one is finalized would only be a warning.
        is_ours = frame.f_globals.get("__name__", "").startswith("rawcuda.core")
        if is_ours and ctrl_c_can_land(event, argument) and not is_generator and next(moments) == moment:
            interrupted.append(frame.f_code.co_name)
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        yield interrupted
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)


def at_every_moment(prepare):
    """Interrupt some work at each moment in turn. `prepare` returns the work, and a check for afterwards."""
    for moment in itertools.count(1):
        work, check = prepare(rawcuda.Context(driver=CpuDriver()))
        with ctrl_c_at(moment) as interrupted:
            work()
        check()
        if not interrupted:
            assert moment > 10
            return


def assert_usable(ctx):
    ctx.synchronize()
    first, second = ctx.upload(ONES), ctx.upload(2 * ONES)
    assert (first.download()[0], second.download()[0]) == (1, 2)


@pytest.mark.parametrize("kind", ["buffer", "pooled", "borrowed"])
def test_ctrl_c_in_close_never_hands_out_freed_memory(kind):
    def prepare(ctx):
        pool, lender = ctx.create_pool(), ctx.upload(ONES)
        if kind == "borrowed":
            buffer = ctx.as_buffer(ByInterface(lender))
        else:
            buffer = (pool if kind == "pooled" else ctx).upload(ONES)
        buffer.fill(3)

        def check():
            buffer.close()
            first, second = pool.upload(ONES), pool.upload(2 * ONES)
            assert (buffer.closed, first.download()[0], second.download()[0]) == (True, 1, 2)
            assert_usable(ctx)

        return buffer.close, check

    at_every_moment(prepare)


def test_ctrl_c_while_arrays_are_held_and_let_go_leaves_the_context_usable():
    def prepare(ctx):
        x = ctx.upload(ONES)

        def work():
            x.write_async(ONES)
            ctx.stream.synchronize()

        return work, lambda: assert_usable(ctx)

    at_every_moment(prepare)


def test_ctrl_c_in_point_to_never_leaves_a_dangling_pointer():
    def prepare(ctx):
        module, targets = ctx.load(POINTERS), [ctx.upload(2 * ONES)]
        pointer = module.globals["p"]
        pointer.point_to(ctx.upload(ONES))

        def check():
            targets.clear()
            ctx.synchronize()
            assert pointer.target().download()[0] in (1, 2)
            pointer.target().close()
            pointer.point_to(None)
            once(module.kernels["nothing"])

        return lambda: pointer.point_to(targets[0]), check

    at_every_moment(prepare)


def test_ctrl_c_at_the_end_of_a_capture_ends_it():
    for moment in range(1, 30):
        ctx = rawcuda.Context(driver=CpuDriver())
        x, capture = ctx.upload(ONES), ctx.capture()
        capture.__enter__()
        with ctrl_c_at(moment):
            capture.__exit__(None, None, None)
        del capture
        assert x.download()[0] == 1


@needs_prompt_frees
@pytest.mark.parametrize("accelerator", ["0", "1"])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_module_that_is_dropped_is_unloaded_without_a_garbage_collection(
    spy, monkeypatch, accelerator, is_prepared
):
    monkeypatch.setenv("RAWCUDA_ACCELERATOR", accelerator)
    with rawcuda.Context(driver=spy) as ctx:
        cell, store = ctx.alloc(1, np.int32), load(ctx, "timing").kernels["store"]
        launch = store.prepare(grid=1, block=1) if is_prepared else lambda *args: once(store, *args)
        gc.disable()
        try:
            for value in range(3):
                launch(cell, value)
            allocation = weakref.ref(cell._resource)
            cell = store = launch = None
            ctx.synchronize()
        finally:
            gc.enable()
        assert (allocation(), "cuModuleUnload" in spy.calls) == (None, True)
