"""Launches on PyTorch's, CuPy's and JAX's arrays and streams, on a GPU. Each test has a process to itself."""

import pytest

from tests.support import in_child, needs_package, only_gpu

both_stubs = pytest.mark.parametrize("accelerator", ["1", "0"], ids=["C", "Python"])

COMMON = """
        import faulthandler, threading, weakref
        faulthandler.dump_traceback_later(25, exit=True)  # A wait behind a shut latch would never end.
        ctx = rawcuda.Context()
        scale = ctx.load("ptx/vector.ptx").kernels["scale"]
        current = scale.prepare(grid=1, block=32, stream="current")
"""


@only_gpu
@needs_package("torch")
@both_stubs
def test_pytorch(cu, accelerator):
    in_child(
        COMMON
        + """
        import torch
        side, tensor = torch.cuda.Stream(), torch.ones(4, device="cuda").add_(0)
        forms = {
            "current": current,
            "object": lambda *args: once(scale, *args, block=32, stream=torch.cuda.current_stream()),
            "ours": lambda *args: once(scale, *args, block=32),
        }
        for launch in [*forms.values()] * 2:
            launch(tensor, 1, 4)

        # Each form comes after the current stream's work, and a synchronous call of ours comes after each.
        view = ctx.as_buffer(tensor)
        for name, launch in forms.items():
            for stream in (side, torch.cuda.default_stream()):
                with Latch(ctx) as latch, torch.cuda.stream(stream):
                    tensor.fill_(1)
                    torch.cuda.synchronize()
                    latch.hold(stream)
                    tensor.add_(1)
                    launch(tensor, 3, 4)
                    threading.Timer(0.05, latch.open).start()
                    assert view.download().tolist() == [6] * 4, name

        # A tensor of another stream is not held, and yet its memory is not reused under the kernel.
        for stream in (side, None, ctx.create_stream(non_blocking=True)):
            with Latch(ctx) as latch:
                with torch.cuda.stream(home := torch.cuda.Stream()):
                    doomed = torch.ones(1 << 20, device="cuda")
                torch.cuda.synchronize()
                address, alive = doomed.data_ptr(), weakref.ref(doomed)
                latch.hold(stream)
                with torch.cuda.stream(side if stream is side else None):
                    once(scale, doomed, 2, 4, stream=stream)
                del doomed
                assert (alive() is None) == (stream in (side, None))
                with torch.cuda.stream(home):
                    assert torch.empty(1 << 20, device="cuda").data_ptr() != address
            ctx.synchronize()
            assert alive() is None

        # In stream order, the allocator reuses the memory at once, as it does after its own operations.
        for name, launch in forms.items():
            with Latch(ctx) as latch:
                latch.hold(torch.cuda.current_stream())
                addresses = set()
                for _ in range(5):
                    launch(temporary := torch.empty(3 << 20, device="cuda"), 2, 4)
                    addresses.add(temporary.data_ptr())
                    del temporary
                assert len(addresses) == 1, name

        # PyTorch's capture takes the launch, even a kernel's first.
        tensor.fill_(1)
        fresh = ctx.load("ptx/vector.ptx").kernels["scale"]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            current(tensor, 2, 4)
            forms["object"](tensor, 3, 4)
            fresh.launch(tensor, 5, 4, elements=4, stream="current")
            with refused(rawcuda.ArgumentError, 'pass stream="current"'):
                forms["ours"](tensor, 7, 4)
        graph.replay()
        assert tensor.tolist() == [30] * 4

        # A stream that PyTorch has only borrowed may be destroyed as soon as the call returns.
        with rawcuda.Context() as brief:
            with torch.cuda.stream(torch.cuda.ExternalStream((lent := brief.create_stream()).handle)):
                for name in ("current", "object"):
                    forms[name](tensor, 2, 4)
        assert view.download().tolist() == [120] * 4

        for host in (torch.ones(4), torch.ones(4, dtype=torch.bfloat16)):
            with refused(rawcuda.ArgumentError, "host"):
                current(host, 2, 4)
    """,
        RAWCUDA_ACCELERATOR=accelerator,
    )


@only_gpu
@needs_package("cupy-cuda13x")
@needs_package("torch")
@both_stubs
def test_cupy(cu, accelerator):
    in_child(
        COMMON
        + """
        import cupy, torch
        array = cupy.ones((2, 4), np.float32)
        array += 0  # Loading this kernel later could wait for the latch.
        current(array, 1, 8)
        view = ctx.as_buffer(array)
        with Latch(ctx) as latch, cupy.cuda.Stream(non_blocking=True) as stream:
            latch.hold(stream)
            array += 1
            current(array, 3, 8)
            threading.Timer(0.05, latch.open).start()
            assert (view.download() == 6).all()

            axpy = ctx.load("ptx/vector.ptx").kernels["axpy"].prepare(grid=1, block=8, stream="current")
            with refused(rawcuda.ArgumentError, 'stream="current" is ambiguous'):
                axpy(array, torch.ones(8, device="cuda"), 1, 8)
            stream.begin_capture()
            current(array, 2, 8)
            graph = stream.end_capture()
        del stream
        graph.launch()
        axpy(array, torch.ones(8, device="cuda"), 1, 8)
        assert (array == 13).all()

        for bad, message in [(array.view(np.int32), "takes float32 data"), (array[:, ::2], "with gaps")]:
            with refused(rawcuda.ArgumentError, message):
                current(bad, 2, 1)
        for _ in range(2):
            once(scale, array[:, ::-2], 2, 1, stream="current", strided=True)
        assert array[0].tolist() == [13, 13, 13, 52]

        # On a stream of ours the array is held, but only until the work is done.
        doomed = array.copy()
        with Latch(ctx) as latch:
            latch.hold()
            once(scale, doomed, 2, 1)
            alive = weakref.ref(doomed)
            del doomed
            assert alive() is not None
        ctx.synchronize()
        assert alive() is None
    """,
        RAWCUDA_ACCELERATOR=accelerator,
    )


@only_gpu
@needs_package("jax")
def test_a_jax_array_in_a_capture(cu):
    in_child(
        COMMON
        + """
        import jax
        axpy, out = ctx.load("ptx/vector.ptx").kernels["axpy"], ctx.zeros(4, np.float32)
        array = jax.numpy.arange(4.0) + 1
        with ctx.capture() as graph:
            axpy.launch(out, array, 2, 4, elements=4)
        del array
        graph.launch()
        assert out.download().tolist() == [2, 4, 6, 8]
    """,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        TF_CPP_MIN_LOG_LEVEL="3",
    )
