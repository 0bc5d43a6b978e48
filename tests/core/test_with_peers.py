"""Zero-copy exchange with the real PyTorch, CuPy, JAX and cuda.core. Each has a process to itself."""

from tests.support import in_child, needs_package, only_gpu

COMMON = """
        import gc, threading, weakref
        ctx = rawcuda.Context()
        scale = ctx.load("ptx/vector.ptx").kernels["scale"]
        grid = np.arange(24, dtype=np.float32).reshape(4, 6)
"""


@only_gpu
@needs_package("torch")
def test_pytorch(cu):
    in_child(
        COMMON
        + """
        import torch
        tensor = torch.from_numpy(grid).cuda()
        assert rawcuda.Context.current().handle == ctx.handle
        scale.launch(tensor, 2, 24, elements=24)
        assert (tensor + 1)[1, 0].item() == 13  # the default stream waits for ours
        assert np.array_equal(ctx.as_buffer(tensor.T[::2]).download(), 2 * grid.T[::2])
        with refused(rawcuda.ArgumentError, "with gaps"):
            once(scale, tensor[:, ::2], 2, 1)
        with refused(rawcuda.ArgumentError, "is on the device; see ctx.as_buffer"):
            ctx.upload(tensor)
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64):
            theirs = torch.ones(3, device="cuda").to(dtype)
            back = torch.from_dlpack(ctx.as_buffer(theirs))
            assert (back.dtype, back.data_ptr()) == (dtype, theirs.data_ptr())
        assert ctx.as_buffer(torch.from_dlpack(ctx.upload(grid[:0]))).shape == (0, 6)
        assert ctx.as_buffer(torch.ones(2).pin_memory()).download().tolist() == [1, 1]

        # Stream order, both ways. PyTorch's kernels are loaded first, since loading one waits for the device.
        theirs, ours = torch.cuda.Stream(), ctx.create_stream(non_blocking=True)
        cell = ctx.upload(np.int32([0]))
        with Latch(ctx) as latch, torch.cuda.stream(theirs):
            made = torch.zeros(1, dtype=torch.int32, device="cuda").add_(0).clone()
            torch.cuda.synchronize()
            latch.hold(theirs)
            made.add_(5)
            once(latch.kernels["copy"], cell, made, stream=ours)
            time.sleep(0.05)
            assert not ours.is_done()
            latch.open()
            assert cell.download() == 5
            latch.hold(ours)
            once(latch.kernels["store"], cell, 6, stream=ours)
            seen = torch.from_dlpack(cell).clone()
            time.sleep(0.05)
            assert not theirs.query()
            latch.open()
            assert seen.item() == 6
        assert torch.cuda.ExternalStream(ours.handle).cuda_stream == ours.__cuda_stream__()[1]

        # Their work in our graph, and ours in theirs.
        tensor.fill_(1).add_(0)
        with ctx.capture() as graph, torch.cuda.stream(torch.cuda.ExternalStream(graph.stream.handle)):
            tensor.add_(1)
            scale.launch(tensor, 3, 24, elements=24)
        graph.launch()
        assert tensor[0, 0].item() == 6
        with torch.cuda.graph(their_graph := torch.cuda.CUDAGraph()):
            scale.launch(tensor, 2, 24, elements=24, stream=torch.cuda.current_stream())
        their_graph.replay()
        assert tensor[0, 0].item() == 12

        # Lifetime.
        with rawcuda.Context() as brief:
            buffers = [brief.upload(grid, pitched=True) for _ in range(4)]
            addresses = [buffer.address for buffer in buffers]
            tensors = [torch.from_dlpack(buffer[1:, ::2]) for buffer in buffers[:3]]
            tensors.append(torch.as_tensor(buffers[3], device="cuda")[1:, ::2])
        del buffers
        ctx.synchronize()
        assert all(np.array_equal(each.cpu(), grid[1:, ::2]) for each in tensors)
        in_thread(lambda: tensors.pop(0) is None)
        with suppress(ZeroDivisionError):
            [tensors.pop(0), 1 / 0]
        ctx.synchronize()
        assert list(map(is_allocated, addresses)) == [False, False, True, True]  # the last two see the exit
    """
    )


@only_gpu
@needs_package("cupy-cuda13x")
def test_cupy(cu):
    in_child(
        COMMON
        + """
        import cupy
        array = cupy.asarray(grid)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            array += 1
            scale.launch(array, 2, 24, elements=24, stream=stream)
            assert array.get()[0, 1] == 4
        assert np.array_equal(ctx.as_buffer(array[::-1, ::2]).download(), 2 * (grid + 1)[::-1, ::2])
        assert ctx.upload_tree([array])[0].address == array.data.ptr
        assert ctx.as_buffer(cupy.from_dlpack(ctx.upload(grid[:0]))).shape == (0, 6)
        only_interface = type("Wrapper", (), {"__cuda_array_interface__": array.T.__cuda_array_interface__})()
        assert ctx.as_buffer(only_interface).strides == (4, 24)

        ours = ctx.create_stream(non_blocking=True)
        assert cupy.cuda.Stream.from_external(ours).ptr == ours.handle
        with rawcuda.Context() as brief:
            buffer = brief.upload(grid, order="F")
            address = buffer.address
            buffer.fill(7, stream=ours)
            shared = [cupy.asarray(buffer), cupy.from_dlpack(buffer), cupy.from_dlpack(buffer, copy=True)]
        assert [each.data.ptr == address for each in shared] == [True, True, False]
        assert all((each == 7).all() for each in shared) and shared[0].flags.f_contiguous
        del shared, buffer
        ctx.synchronize()
        assert not is_allocated(address)

        with rawcuda.Context.create() as private, Latch(private) as latch:
            with refused(rawcuda.ArgumentError, "of another context"):
                private.as_buffer(array)
            cell = private.upload(np.int32([0]))
            cupy.from_dlpack(cell).copy()
            latch.hold()
            once(latch.kernels["store"], cell, 6)
            threading.Timer(0.1, latch.open).start()
            assert cupy.from_dlpack(cell).copy() == 6
        cupy.kept = cupy.from_dlpack(ctx.upload(grid))
    """
    )


@only_gpu
@needs_package("jax")
def test_jax(cu):
    in_child(
        COMMON
        + """
        import jax, ml_dtypes
        array, out = jax.numpy.asarray(grid) + 1, ctx.upload(np.zeros(24, np.float32))
        ctx.load("ptx/vector.ptx").kernels["axpy"].launch(out, array, 2, 24, elements=24)
        assert np.array_equal(out.download(), 2 * (grid.ravel() + 1))
        assert ctx.as_buffer(array).address == array.unsafe_buffer_pointer() == rawcuda.explain(array).address
        assert ctx.as_buffer(jax.dlpack.from_dlpack(ctx.upload(grid[:0]))).shape == (0, 6)
        with rawcuda.Context() as brief:
            buffer = brief.upload(grid)
            address, shared = buffer.address, jax.dlpack.from_dlpack(buffer)
            halves = jax.dlpack.from_dlpack(brief.upload(grid.astype(ml_dtypes.bfloat16)))
        assert shared.unsafe_buffer_pointer() == address
        assert np.array_equal(shared, grid) and halves.dtype == ml_dtypes.bfloat16
    """,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        TF_CPP_MIN_LOG_LEVEL="3",
    )


@only_gpu
@needs_package("cuda-core")
def test_cuda_core_and_its_bindings(cu):
    in_child(
        COMMON
        + """
        from cuda import core
        from cuda.bindings import driver
        from cuda.core.utils import StridedMemoryView
        device = core.Device()
        device.set_current()
        theirs = device.create_stream()
        memory = device.memory_resource.allocate(96, stream=theirs)
        theirs.sync()
        buffer = ctx.as_buffer(memory).view(np.float32, (4, 6))
        buffer.write(grid)
        scale.launch(memory.handle, 2, 24, elements=24, stream=theirs)
        theirs.close()
        assert np.array_equal(buffer.download(), 2 * grid)

        view = StridedMemoryView.from_dlpack(buffer[1:, ::2], stream_ptr=-1)
        assert (view.ptr, view.shape, view.strides) == (buffer.address + 24, (3, 3), (6, 2))
        assert StridedMemoryView.from_cuda_array_interface(buffer, stream_ptr=-1).ptr == buffer.address
        assert int(device.create_stream(ctx.stream).handle) == ctx.stream.handle
        assert int(driver.cuStreamGetCtx(ctx.stream.handle)[1]) == ctx.handle
        assert driver.cuFuncGetName(scale.handle)[1] == b"_Z5scalePffi"
        raw.load().cuCtxSetCurrent(driver.cuCtxGetCurrent()[1])
    """
    )
