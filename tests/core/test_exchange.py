"""DLPack, the CUDA array interface and the stream protocol, against stand-ins that follow the specs."""

import ctypes
import gc
import threading
import weakref

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.core.interop import dlpack
from rawcuda.core.types.layout import Layout
from tests.core.stand_ins import ByDLPack, ByInterface, ByOldDLPack, ForeignStream
from tests.support import (
    ROOT,
    Latch,
    in_child,
    in_thread,
    is_allocated,
    load,
    needs_package,
    once,
    only_cpu,
    only_gpu,
    refused,
)

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(params=[ByInterface, ByDLPack, ByOldDLPack])
def foreign(request):
    return request.param


@pytest.mark.parametrize("key", [..., (1, 2), slice(0), (slice(None, None, -1), slice(1, None, 2))], ids=str)
def test_import_keeps_the_strides(ctx, foreign, key):
    theirs = ctx.upload(GRID)[key]
    buffer = ctx.as_buffer(foreign(theirs))
    assert buffer.download().tolist() == GRID[key].tolist()
    assert buffer.address == theirs.address or not theirs.nbytes


def test_foreign_arrays_go_wherever_buffers_go(ctx, foreign):
    x, module = ctx.upload(GRID[0]), ctx.load(ROOT / "ptx/population.ptx")
    scale = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"]
    scale.launch(foreign(x), 2, 6, elements=6)
    scale.prepare(grid=1, block=6)(foreign(x), 2, 6)
    once(scale, foreign(x), 2, 6, block=6)
    copy = ctx.alloc(6, np.float32)
    copy.copy_from(foreign(x))
    assert copy.download().tolist() == (GRID[0] * 8).tolist()
    module.globals["population"].point_to(foreign(x))
    assert (
        module.globals["population"].target().address == ctx.upload_tree([foreign(x)])[0].address == x.address
    )
    with ctx.capture() as graph:
        once(scale, foreign(copy), 2, 1)
    graph.launches[0].update(foreign(x[1:]), 2, 1)
    graph.launch()
    assert x[1].download() == 16


def test_they_are_checked_as_buffers_are(ctx, foreign):
    scale, grid = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"], ctx.upload(GRID)
    for argument, message in [(grid[:, ::2], "with gaps"), (grid.view(np.int32), "takes float32 data")]:
        with refused(rawcuda.ArgumentError, message):
            once(scale, foreign(argument), 2, 1)
    with refused(rawcuda.ArgumentError, "takes 3 arguments, got 2"):
        scale.launch(foreign(grid), 2, elements=1)


@pytest.mark.parametrize("use", ["launch", "point_to", "tree"])
def test_they_are_kept_alive_for_as_long_as_they_are_needed(ctx, latch, foreign, use):
    array = foreign(ctx.alloc(1, np.int32))
    watched, holder = weakref.ref(array), ctx.load(ROOT / "ptx/population.ptx")
    if use == "launch":
        latch.hold()
        once(latch.kernels["store"], array, 1)
    elif use == "point_to":
        holder.globals["squares"].point_to(array)
    else:
        holder = ctx.upload_tree([array])
    del array
    ctx.free_bytes()
    assert watched()
    latch.open()
    holder.close()
    ctx.synchronize()
    assert watched() is None


def test_a_loop_of_launches_holds_only_what_is_in_flight(ctx, foreign):
    store, x = load(ctx, "timing").kernels["store"].prepare(grid=1, block=1), ctx.alloc(1, np.int32)
    state = ctx._resource.state
    for value in range(50):
        store(foreign(x), value)
        raw.load().cuStreamSynchronize(ctx.stream.handle)
    assert (sum(map(len, state.streams.in_flight.pending.values())), state.garbage) == (1, [])


def test_read_only_flags_come_in(ctx):
    x = ctx.upload(GRID)
    for array in (ByDLPack(x, read_only=True), ByInterface(x, data=(x.address, True))):
        assert ctx.as_buffer(array).read_only


def test_the_producer_is_told_our_stream(ctx):
    array, side = ByDLPack(ctx.alloc(1, np.int32)), ctx.create_stream()
    ctx.as_buffer(array)
    once(load(ctx, "timing").kernels["store"], array, 1, stream=side)
    assert array.streams == [ctx.stream.handle, side.handle]


def test_we_wait_for_the_stream_that_an_interface_names(ctx, latch, their_stream):
    x, out = ctx.upload(np.int32([0])), ctx.alloc(1, np.int32)
    latch.hold(their_stream)
    once(latch.kernels["store"], x, 5, stream=their_stream)
    once(latch.kernels["copy"], out, ByInterface(x, stream=their_stream.__cuda_stream__()[1]))
    assert not ctx.stream.is_done()
    latch.open()
    ctx.stream.synchronize()
    assert out.download() == 5


def test_bad_producers_are_named(ctx):
    x = ctx.upload(GRID)
    for array, message in [
        (ByDLPack(x, ordinal=1), "on device 1, but this context is on <Device 0"),
        (ByInterface(x, mask=x), "with a mask"),
        (ByInterface(x, stream=0), "the ambiguous stream 0"),
        (ByInterface(x, typestr="what"), "is malformed"),
        (ByInterface(x, data=(GRID.ctypes.data, False)), "whose memory the driver does not know"),
        ([1], "takes an array with DLPack or the CUDA array interface, got a list"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            ctx.as_buffer(array)


def test_an_array_of_another_context_is_refused(ctx, other_ctx, foreign):
    for memory in (ctx.upload(GRID), ctx.create_pool().upload(GRID), ctx.alloc_managed(1, np.int8)):
        with refused(rawcuda.ArgumentError, "cannot be ordered with ours; use rawcuda.Context()"):
            other_ctx.as_buffer(foreign(memory))
        assert other_ctx.admit(ctx.as_buffer(foreign(memory))).address == memory.address
    theirs = foreign(other_ctx.upload(GRID))
    with refused(rawcuda.ArgumentError, "cannot be ordered with ours; use Context.current()"):
        ctx.as_buffer(theirs)
    with other_ctx.activate(), rawcuda.Context.current() as borrowed:
        assert np.array_equal(borrowed.as_buffer(theirs).download(), GRID)


def test_a_borrowed_primary_context_is_known_for_it(cu, spy):
    with rawcuda.shared_context().activate(), rawcuda.Context.current(driver=spy) as borrowed:
        assert borrowed.as_buffer(ByInterface(borrowed.create_pool().upload(GRID))).shape == GRID.shape


@only_gpu
@pytest.mark.parametrize("protocol", ["DLPack", "interface"])
def test_a_private_contexts_work_is_done_before_a_default_stream_gets_its_buffer(other_ctx, protocol):
    cell = other_ctx.upload(np.int32([0]))
    with Latch(other_ctx) as latch:
        latch.hold()
        threading.Timer(0.05, latch.open).start()
        cell.__dlpack__(stream=1) if protocol == "DLPack" else cell.__cuda_array_interface__
        assert other_ctx.stream.is_done()


def test_work_on_a_foreign_stream_is_waited_for(ctx, latch, their_stream):
    x = ctx.upload(np.int32([0]))
    with ctx.wrap_stream(their_stream) as wrapped:
        for value, stream in enumerate((their_stream, wrapped), 1):
            latch.hold(stream)
            latch.kernels["store"].prepare(grid=1, block=1, stream=stream)(x, value)
            with pytest.raises(rawcuda.WaitTimeoutError):
                ctx.synchronize(0.01)
            latch.open()
            assert x.download() == value
        assert wrapped.__cuda_stream__() == their_stream.__cuda_stream__()
    ctx.stream.wait(their_stream)
    x.fill(9, stream=ForeignStream(0))
    assert x.download() == 9


def test_a_copy_through_the_host_comes_after_their_streams_work(cu, ctx, latch, their_stream):
    source, target = ctx.upload(np.int32([0, 0])), ctx.alloc(2, np.int32)
    address = ctypes.c_void_p(source.address)
    with ctx.activate():  # raw calls, of which we know nothing
        for name, arguments in [("latch", [latch.shut()]), ("store", [address, ctypes.c_int(7)])]:
            table = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
            handle = their_stream.__cuda_stream__()[1]
            cu.cuLaunchKernel(latch.kernels[name].handle, 1, 1, 1, 1, 1, 1, 0, handle, table, None)
    threading.Timer(0.05, latch.open).start()
    target.copy_from(source[::-1], stream=their_stream)
    assert target.download().tolist() == [0, 7]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_their_graph_takes_only_what_needs_no_keeping(cu, ctx, their_stream, is_wrapped):
    x, y, pinned = ctx.alloc(2, np.int32), ctx.alloc(2, np.int32), ctx.pinned(2, np.int32)
    wrapped, handle = ctx.wrap_stream(their_stream), their_stream.__cuda_stream__()[1]
    stream = wrapped if is_wrapped else their_stream
    with ctx.activate():
        cu.cuStreamBeginCapture(handle, raw.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            x.write_async(pinned, stream=stream)
            y.copy_from(x, stream=stream)
            for message, mistake in {
                "cannot take a converted copy": lambda: x.write_async([1, 2], stream=stream),
                "cannot take a Python callback": lambda: wrapped.call(print),
                "has to go through the host": lambda: y.copy_from(x[::-1], stream=stream),
            }.items():
                with refused(rawcuda.ArgumentError, message):
                    mistake()
        finally:
            cu.cuStreamEndCapture(handle, graph := raw.CUgraph())
        cu.cuGraphInstantiateWithFlags(executable := raw.CUgraphExec(), graph, 0)
        pinned[:] = 3, 4
        cu.cuGraphLaunch(executable, handle)
        cu.cuStreamSynchronize(handle)
        cu.cuGraphExecDestroy(executable)
        cu.cuGraphDestroy(graph)
    wrapped.close()
    assert y.download().tolist() == [3, 4]


def test_a_stream_of_another_context_is_refused(ctx, other_ctx):
    with refused(rawcuda.ArgumentError, "belongs to another context"):
        ctx.wrap_stream(other_ctx.stream.handle)


@needs_package("cuda-bindings")
def test_cuda_pythons_handles_are_taken(cu, ctx):
    from cuda.bindings import driver

    x = ctx.alloc(1, np.int32)
    pointer, stream = driver.CUdeviceptr(x.address), driver.CUstream(ctx.stream.handle)
    once(load(ctx, "timing").kernels["store"], pointer, 3, stream=stream)
    cu.cuStreamSynchronize(stream)
    assert ctx.lookup(pointer).download() == 3
    assert int(driver.CUstream(int(raw.CUstream(ctx.stream.handle)))) == ctx.stream.handle


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_what_a_capsule_says(ctx, on_gpu, version):
    view = ctx.upload(GRID, pitched=True)[1:, ::2]
    capsule = view.__dlpack__(max_version=version)
    tensor, versioned = dlpack.inside(capsule)
    assert (tensor.shape[:2], tensor.strides[:2], bool(versioned)) == ([3, 3], [128, 2], bool(version))
    assert (tensor.device_type, tensor.device_id) == view.__dlpack_device__() == (2 if on_gpu else 1, 0)
    assert (tensor.data + tensor.byte_offset == view.address) is on_gpu


def test_an_empty_tensor_has_no_address(ctx):
    capsule = ByDLPack(empty := ctx.alloc((0, 3), np.int8)).__dlpack__(stream=None)
    assert dlpack.inside(capsule)[0].data is None
    assert ctx.as_buffer(ByDLPack(empty)).download().shape == (0, 3)


def test_types_that_numpy_lacks_go_both_ways(ctx):
    bfloat16 = np.dtype([("bfloat16", "u2")])
    buffer = ctx.alloc(3, bfloat16)
    capsule = buffer.__dlpack__()
    assert (dlpack.inside(capsule)[0].code, ctx.as_buffer(ByDLPack(buffer)).dtype) == (4, bfloat16)
    with pytest.raises(BufferError):
        ctx.alloc(1, "i4,f4").__dlpack__()


def test_a_copy_for_the_host(ctx, on_gpu):
    buffer = ctx.upload(GRID)
    assert np.array_equal(np.from_dlpack(buffer[::2], device="cpu"), GRID[::2])
    capsule = buffer.__dlpack__(copy=True, max_version=(1, 0))
    assert dlpack.inside(capsule)[1].flags == dlpack.IS_COPIED
    for options in ({"dl_device": (2, 5)}, {"stream": "x"}, *[{"dl_device": (1, 0), "copy": False}] * on_gpu):
        with pytest.raises(BufferError):
            buffer.__dlpack__(**options)


@only_cpu
def test_numpy_shares_the_cpu_drivers_memory(ctx):
    buffer = ctx.upload(GRID)
    buffer[0].fill(-1)
    array = np.from_dlpack(buffer[:, ::-2])
    assert array[0].tolist() == [-1] * 3
    buffer[1].write([0, 1, 2, 3, 4, 5])
    assert array[1].tolist() == [5, 3, 1]
    if np.lib.NumpyVersion(np.__version__) >= "2.2.5":  # Before that, from_dlpack gave a read-only array.
        array[1] = 9
        assert buffer[1].download().tolist() == [0, 9, 2, 9, 4, 9]
    assert not hasattr(buffer, "__cuda_array_interface__")


@pytest.mark.parametrize("how", ["another thread", "an exception"])
def test_a_capsule_keeps_the_memory_and_its_context(spy, how):
    with rawcuda.Context.create(driver=spy) as ctx:
        target = ctx.alloc(1, np.int8)
        capsules = [ctx.upload_tree([target]).__dlpack__()]
    assert not {"cuMemFree", "cuCtxDestroy"} & set(spy.calls)
    if how == "another thread":
        in_thread(capsules.clear)
    else:
        with refused(ZeroDivisionError, "division"):
            [capsules.pop(), 1 / 0]
    gc.collect()
    rawcuda.shared_context().synchronize()
    before_the_end = spy.calls[: spy.calls.index("cuCtxDestroy")]
    assert before_the_end.count("cuMemFree") == spy.calls.count("cuMemAlloc") >= 2


def test_capsules_that_live_until_exit_are_silent(cu):
    in_child("""
        buffer = rawcuda.Context().alloc(4, np.int8)
        cycle = [buffer.__dlpack__(), buffer.__dlpack__(max_version=(1, 0))]
        cycle.append(cycle)
        sys.kept = buffer.__dlpack__()
    """)


def test_a_pooled_buffer_that_is_lent_is_not_handed_out(ctx):
    pool = ctx.create_pool()
    with pool.alloc(4, np.int8) as buffer:
        address, capsule = buffer.address, buffer.__dlpack__()
    other = pool.alloc(4, np.int8)
    del capsule
    another = pool.alloc(4, np.int8)
    assert address not in (other.address, another.address)
    ctx.synchronize()
    assert (pool.alloc(4, np.int8).address, is_allocated(another.address)) == (address, True)


def test_a_layout_that_is_packed_is_known_for_it():
    assert Layout.strided((2, 3), (4, 8), np.dtype("f4")).order == "F"
