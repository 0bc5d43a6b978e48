"""Debug mode behind another driver, and beside captures."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.cpu import CpuDriver
from rawcuda.debug import Debugger
from tests.debug.support import PassThrough, mistake
from tests.support import in_thread, load, once


def test_a_pass_through_wrapper_keeps_use_after_free_reports(driver):
    wrapper = PassThrough(Debugger(driver))
    with rawcuda.Context(driver=wrapper) as ctx:
        poke, pool = load(ctx, "bounds").kernels["poke"], ctx.create_pool()
        for allocator in (ctx, pool):
            with allocator.alloc(4, np.int32) as gone:
                address = gone.address
            successor = allocator.alloc(4, np.int32)
            successor.fill(0)
            ctx.synchronize()
            assert mistake(poke, address, 0)[0] == "freed"
            assert (rawcuda.explain(address, ctx).kind, successor.download().any()) == ("freed", False)
        assert len(rawcuda.debug.leaks(driver=wrapper)) >= 2


def test_a_pass_through_wrapper_keeps_the_cpu_drivers_own_reports():
    with rawcuda.Context(driver=PassThrough(CpuDriver())) as ctx:
        poke, address = load(ctx, "bounds").kernels["poke"], ctx.upload(np.zeros(4, np.int32)).address
        _successor = ctx.upload(np.zeros(4, np.int32))
        once(poke, address, 0)
        with pytest.raises(rawcuda.CudaError, match="which was freed"):
            ctx.synchronize()


def test_what_debug_mode_allocates_for_itself_is_no_leak(driver):
    debugger = Debugger(driver, races=True)
    with rawcuda.Context(driver=debugger) as ctx:
        with load(ctx, "bounds") as module, ctx.alloc(4, np.int32) as x:
            once(module.kernels["poke"], x, 0)
        in_thread(ctx.synchronize)  # With a second thread, this waits through a scratch allocation.
        assert [leak for leak in rawcuda.debug.leaks(driver=debugger) if leak.kind != "context"] == []


def test_a_long_chain_of_resident_trees_is_no_leak():
    debugger = Debugger(CpuDriver())
    with rawcuda.Context(driver=debugger) as ctx:
        head = ctx.alloc(1, np.int8)
        for _ in range(1200):
            head = ctx.upload_tree([head])
        ctx.resident["chain"] = head
        assert [leak for leak in rawcuda.debug.leaks(driver=debugger) if leak.kind != "context"] == []
        del ctx.resident["chain"]


@contextmanager
def global_capture(ctx, cu, statuses):
    """Capture as PyTorch does, in the mode that forbids the most. The last status goes to `statuses`."""
    with ctx.activate():
        cu.cuStreamCreate(stream := raw.CUstream(), raw.CU_STREAM_NON_BLOCKING)
        cu.cuStreamBeginCapture(stream, raw.CU_STREAM_CAPTURE_MODE_GLOBAL)
        try:
            yield
        finally:
            statuses.append(cu.unchecked.cuStreamEndCapture(stream, graph := raw.CUgraph()))
            if graph:
                cu.cuGraphDestroy(graph)
            cu.cuStreamDestroy(stream)


@pytest.mark.parametrize("options", [{"quarantine_bytes": 0}, {"all": True, "guard_pages": True}], ids=str)
@pytest.mark.parametrize("where", ["this thread", "another thread", "another context"])
def test_debug_mode_spoils_no_capture(driver, where, options):
    debugger, statuses = Debugger(driver, **options), []
    make = rawcuda.Context.create if where == "another context" else rawcuda.Context

    def work():
        with load(other, "bounds") as module, other.alloc(4, np.int32) as x:
            x.write_async(other.pinned(4, np.int32))
            once(module.kernels["poke"], x, 0)
            assert mistake(module.kernels["poke"], x, 4)[0] == "out_of_bounds"

    with (
        rawcuda.Context(driver=debugger) as ctx,
        make(driver=debugger) as other,
        global_capture(ctx, raw.load(debugger), statuses),
    ):
        in_thread(work) if where == "another thread" else work()
    assert statuses == [raw.CUDA_SUCCESS]


@pytest.mark.parametrize("guard_pages", [False, True])
@pytest.mark.parametrize("call", ["cuMemAlloc", "cuMemFree", "cuModuleUnload"])
def test_the_programs_own_mistake_still_spoils_a_capture(driver, call, guard_pages):
    debugger, statuses = Debugger(driver, guard_pages=guard_pages), []
    cu = raw.load(debugger)
    with rawcuda.Context(driver=debugger) as ctx:
        x, module = ctx.alloc(4, np.int32), load(ctx, "timing")
        arguments = {
            "cuMemAlloc": (raw.CUdeviceptr(), 4),
            "cuMemFree": (x.address,),
            "cuModuleUnload": (module.handle,),
        }
        with global_capture(ctx, cu, statuses):
            statuses.append(getattr(cu.unchecked, call)(*arguments[call]))
    assert statuses == [raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, raw.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED]


def test_one_thread_captures_while_another_frees(checking):
    ctx, is_capturing, has_freed = checking(quarantine_bytes=0), threading.Event(), threading.Event()
    x, doomed = ctx.alloc(4, np.float32), [ctx.alloc(4, np.float32) for _ in range(20)]

    def free():
        is_capturing.wait()
        while doomed:
            doomed.pop().close()
        has_freed.set()

    (thread := threading.Thread(target=free)).start()
    with ctx.capture() as graph:
        x.fill(1)
        is_capturing.set()
        assert has_freed.wait(30)
    thread.join()
    graph.launch()
    assert x.download().tolist() == [1] * 4


def test_another_librarys_replay_is_not_held_to_the_bounds_of_some_other_launch(driver, checking):
    ctx, unseen = checking(exact_views=True), raw.load(driver)
    poke, x = load(ctx, "bounds").kernels["poke"], ctx.upload(np.zeros(4, np.int32))
    stream = ctx.create_stream(non_blocking=True)
    with ctx.activate():
        unseen.cuStreamBeginCapture(stream.handle, raw.CU_STREAM_CAPTURE_MODE_GLOBAL)
        once(poke, x, 3, stream=stream)
        unseen.cuStreamEndCapture(stream.handle, graph := raw.CUgraph())
        unseen.cuGraphInstantiate(executable := raw.CUgraphExec(), graph, 0)
        once(poke, x[:1], 0)
        unseen.cuGraphLaunch(executable, stream.handle)
        stream.synchronize()
        unseen.cuGraphExecDestroy(executable)
        unseen.cuGraphDestroy(graph)
    assert x.download().tolist() == [7, 0, 0, 7]
