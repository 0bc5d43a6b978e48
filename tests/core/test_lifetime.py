"""The rules of ownership."""

import copy
import gc
import pickle
import threading

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.support import (
    KERNELS,
    Latch,
    in_child,
    in_thread,
    is_allocated,
    load,
    needs_prompt_frees,
    once,
    only_cpu,
    only_gpu,
    refused,
)


def empty_graph(ctx):
    with ctx.capture() as graph:
        return graph


OWNERS = {
    "Context": (lambda ctx: rawcuda.Context(), lambda it: it.alloc(1, np.int8)),
    "Buffer": (lambda ctx: ctx.alloc(3, np.int8), lambda it: it.download()),
    "Module": (lambda ctx: load(ctx, "timing"), lambda it: it.kernels["store"]),
    "Stream": (lambda ctx: ctx.create_stream(), lambda it: it.synchronize()),
    "Pool": (lambda ctx: ctx.create_pool(), lambda it: it.alloc(1, np.int8)),
    "Graph": (empty_graph, lambda it: it.launch()),
    "Event": (lambda ctx: ctx.stream.record(), lambda it: it.synchronize()),
}


@pytest.mark.parametrize("kind", OWNERS)
def test_every_owner_behaves_alike(ctx, kind):
    make, use = OWNERS[kind]
    with make(ctx) as owner:
        use(owner)
        assert repr(owner).startswith(f"<{kind} ")
        for duplicate in (pickle.dumps, copy.copy):
            with refused(TypeError, "cannot be pickled or copied"):
                duplicate(owner)
    owner.close()
    assert owner.closed
    assert repr(owner).startswith(f"<closed {kind} ")
    with refused(rawcuda.ClosedError, "was closed"):
        use(owner)


@pytest.mark.parametrize("kind", list(OWNERS)[1:])
def test_closing_a_context_closes_what_was_made_through_it(cu, kind):
    make, use = OWNERS[kind]
    with rawcuda.Context() as ctx:
        child = make(ctx)
    with refused(rawcuda.ClosedError, "was closed with its context"):
        use(child)


@needs_prompt_frees
def test_children_keep_their_parents_alive_and_no_longer(spy):
    def make():
        ctx = rawcuda.Context.create(driver=spy)
        return load(ctx, "timing").kernels["store"].prepare(grid=1, block=1), ctx.alloc(2, np.int32)[1:]

    gc.disable()  # so that a reference cycle would show
    try:
        store, view = make()
        rawcuda.shared_context().synchronize()
        store(view, 3)
        assert view.download() == 3
        del store, view
        spy.calls.clear()
        rawcuda.shared_context().synchronize()
    finally:
        gc.enable()
    releases = [call for call in spy.calls if call in ("cuMemFree", "cuModuleUnload", "cuCtxDestroy")]
    assert sorted(releases[:2]) == ["cuMemFree", "cuModuleUnload"]
    assert releases[2:] == ["cuCtxDestroy"]


def test_a_finalizer_only_queues_the_free(spy):
    with rawcuda.Context(driver=spy) as ctx:
        cycle = [ctx.alloc(1, np.int8)]
        cycle.append(cycle)
        del cycle
        spy.calls.clear()
        in_thread(gc.collect)
        assert spy.calls == []
        ctx.alloc(2, np.int8)
        assert spy.calls.count("cuMemFree") == 1


@only_gpu
def test_a_dropped_block_serves_the_next_buffer_of_its_size_once_the_device_is_done(spy):
    with rawcuda.Context(driver=spy) as ctx, Latch(ctx) as latch:
        ctx.alloc(3, np.int32)
        spy.calls.clear()
        ctx.alloc(12, np.uint8)
        assert not {"cuMemAlloc", "cuMemFree"} & set(spy.calls)
        latch.hold()
        ctx.alloc(12, np.uint8)
        assert "cuMemAlloc" in spy.calls


@only_cpu
def test_the_cpu_driver_reports_a_dropped_address_even_if_its_size_is_allocated_again(cu):
    printed = in_child("""
        ctx = rawcuda.Context()
        address, new = ctx.upload(np.int32([1])).address, ctx.upload(np.int32([2]))
        once(load(ctx, "timing").kernels["store"], address, 3)
        with refused(rawcuda.CudaError, "which was freed"):
            ctx.synchronize()
        print("reported")
    """)
    assert printed == "reported\n"


def test_nothing_is_freed_under_queued_work(ctx, latch):
    source, out = ctx.upload(np.int32([6])), ctx.alloc(1, np.int32)
    address = source.address
    latch.hold()
    once(latch.kernels["copy"], out, source)
    del source
    ctx.free_bytes()  # an ordinary call, which must neither free nor wait
    assert is_allocated(address)
    latch.open()
    assert out.download() == 6
    assert not is_allocated(address)


@pytest.mark.parametrize("call", ["argument", "global", "module", "stream", "context", "download"])
def test_a_close_never_frees_under_another_threads_call(spy, call):
    ctx = rawcuda.Context(driver=spy)
    module, stream = load(ctx, "symbols"), ctx.create_stream()
    out, target = ctx.alloc(8, np.float32), ctx.alloc(8, np.float32)
    module.globals["current"].point_to(target)
    report = module.kernels["report"].prepare(grid=1, block=1, stream=stream)
    victim = {"global": target, "module": module, "stream": stream, "context": ctx}.get(call, out)
    releases = {"cuMemFree", "cuModuleUnload", "cuStreamDestroy", "cuDevicePrimaryCtxRelease"}
    during = []

    def close_meanwhile():
        spy.calls.clear()
        in_thread(victim.close)
        during.append(releases.intersection(spy.calls))

    spy.hooks["cuMemcpyDtoHAsync" if call == "download" else "cuLaunchKernelEx"] = close_meanwhile
    _ = out.download() if call == "download" else report(out)
    assert during == [set()]
    rawcuda.shared_context().synchronize()
    in_thread(lambda: rawcuda.Context(driver=spy).synchronize())
    assert releases.intersection(spy.calls)
    ctx.close()


@pytest.mark.parametrize(
    ("make", "failing", "undone"),
    [
        (lambda ctx: ctx.upload(np.zeros(3, "i4,f4")), "cuMemcpyHtoD", "cuMemFree"),
        (lambda ctx: ctx.stream.record(), "cuEventRecord", "cuEventDestroy"),
        (lambda ctx: rawcuda.Context.create(ctx.device), "cuStreamCreate", "cuCtxDestroy"),
    ],
)
def test_a_failed_constructor_leaves_nothing_behind(spy, make, failing, undone):
    with rawcuda.Context(driver=spy) as ctx:
        spy.fail_once(failing, raw.CUDA_ERROR_UNKNOWN)
        with refused(rawcuda.CudaError, "CUDA_ERROR_UNKNOWN"):
            make(ctx)
        assert spy.calls.count(undone) == 1


def test_a_failed_release_is_one_warning(spy):
    with rawcuda.Context.create(driver=spy) as ctx:
        buffer = ctx.alloc(3, np.int8)
        spy.fail_once("cuMemFree", raw.CUDA_ERROR_UNKNOWN)
        with pytest.warns(
            rawcuda.CleanupWarning, match=r"could not release a buffer \(int8\[3\]\): cuMemFree"
        ):
            buffer.close()
    assert spy.calls.count("cuMemFree") == 1


def test_a_free_is_put_off_if_the_wait_for_it_fails(spy):
    with rawcuda.Context(driver=spy) as ctx:
        buffer = ctx.alloc(3, np.int8)
        spy.fail_once("cuCtxPushCurrent", raw.CUDA_ERROR_UNKNOWN)
        with pytest.warns(rawcuda.CleanupWarning, match="could not wait for the device"):
            buffer.close()
        assert "cuMemFree" not in spy.calls
    assert spy.calls.count("cuMemFree") == 1


def test_threads_allocate_launch_and_close_at_once(ctx):
    store = load(ctx, "timing").kernels["store"].prepare(grid=1, block=1)
    results = {}

    def work(value):
        for _ in range(30):
            with ctx.alloc(1, np.int32) as out:
                store(out, value)
                results.setdefault(value, set()).add(int(out.download()[0]))

    threads = [threading.Thread(target=work, args=[value]) for value in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {value: {value} for value in range(8)}


def test_exit_with_live_objects_and_work_in_flight_is_silent(cu):
    printed = in_child(f"""
        import atexit
        atexit.register(lambda: print("frees:", spy.calls.count("cuMemFree")))
        spy = Spy(raw.load().driver)
        ctx = rawcuda.Context.create(driver=spy)
        module, stream = ctx.load({str(KERNELS / "symbols.ptx")!r}), ctx.create_stream()
        module.globals["current"].point_to(ctx.alloc(8, np.float32))
        ctx.resident["module"], address = module, ctx.alloc(1, np.int8).detach()
        once(module.kernels["add_to_current"], 1, stream=stream)
        scope = ctx.activate()
        scope.__enter__()
    """)
    assert printed == "frees: 0\n"


def test_a_release_that_ctrl_c_kept_off_the_list_still_runs(ctx):
    buffer = ctx.alloc(1, np.int32)
    address = buffer.address
    del ctx._resource.state.unreleased[id(buffer._resource._release)]
    buffer.close()
    assert not is_allocated(address)
