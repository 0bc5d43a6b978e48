"""PyTorch's and CuPy's operations and arrays in rawcuda's graphs."""

from tests.support import in_child, needs_package, only_gpu

pytestmark = only_gpu

TORCH = """
        import torch
        ctx = rawcuda.Context()
        def on(stream):
            return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))
"""


@needs_package("torch")
def test_a_replay_leaves_other_tensors_alone(cu):
    """The first capture has the private pools turned off, to show the damage that they prevent."""
    script = f"""{TORCH}
        import contextlib, rawcuda.core.graph as module
        x = torch.ones(1 << 18, device="cuda")
        for module.private_pools in (lambda capture: contextlib.nullcontext(), module.private_pools):
            with ctx.capture() as graph, on(graph.stream):
                y = (x + 1) * 2 + 3
                # PyTorch gives freed memory only to the stream that had it.
                theirs = torch.cuda.current_stream()
            with torch.cuda.stream(theirs):
                others = [torch.empty(1 << 18, device="cuda") for _ in range(3)]
            for other in others:
                other.zero_()
            ctx.synchronize()
            graph.launch()
            print(y[0].item(), "damaged" if any(other.any() for other in others) else "intact")
        torch.cuda.empty_cache()
        others = [torch.zeros(1 << 18, device="cuda") for _ in range(30)]
        x += 1
        graph.launch()
        print(y[0].item(), "damaged" if any(other.any() for other in others) else "intact")
    """
    assert in_child(script).splitlines() == ["7.0 damaged", "7.0 intact", "9.0 intact"]


@needs_package("torch")
def test_pytorch_runs_in_a_loop_and_gets_its_memory_back(cu):
    script = f"""{TORCH}
        weight = (2 * torch.eye(64, device="cuda")).requires_grad_()
        state, count = torch.ones(64, 64, device="cuda"), torch.tensor([3], device="cuda")
        (state @ weight).sum().backward()  # cuBLAS must be set up before a capture.
        with ctx.capture() as graph, on(graph.stream), torch.no_grad():
            one = torch.ones_like(state)
            with graph.while_(count):
                product = state @ weight + one
                del one
                state.copy_(product + torch.zeros_like(state))
                count -= 1
        graph.launch()
        print(state[0, 0].item())

        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        with ctx.capture() as inner, on(inner.stream):
            state += torch.ones(1 << 24, device="cuda")[0]
        with ctx.capture() as outer:
            inner.launch()
        for each in (inner, outer):
            each.launch()
            each.close()
            torch.cuda.empty_cache()
            print(state[0, 0].item(), (torch.cuda.memory_reserved() - before) >> 26)
    """
    assert in_child(script).splitlines() == ["15.0", "16.0 1", "17.0 0"]


@needs_package("torch")
def test_tensors_live_as_long_as_a_launch_needs_them(cu):
    script = """
        import torch, weakref
        ctx = rawcuda.Context()
        add, latch = load(ctx, "graphs").kernels["add"], Latch(ctx)
        tensors = [torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(3)]
        watched = list(map(weakref.ref, tensors))
        alive = lambda: print(*(int(each() is not None) for each in watched))
        with ctx.capture() as graph:
            once(add, tensors.pop(0), 1)
        [launch] = graph.launches
        latch.hold()
        while tensors:
            graph.launch()
            launch.update(tensors.pop(), 1) if tensors[1:] else launch.update_argument(0, tensors.pop())
        launch.update_argument(1, 5)
        graph.launch()
        alive()
        latch.open()
        ctx.synchronize()
        alive()
        graph.close()
        alive()
    """
    assert in_child(script).splitlines() == ["1 1 1", "0 1 0", "0 0 0"]


@needs_package("cupy-cuda13x")
def test_a_replay_leaves_other_cupy_arrays_alone(cu):
    script = """
        import cupy
        ctx, x = rawcuda.Context(), cupy.ones(1 << 18)
        ((x + 1) * 2 + 3).get()  # CuPy must compile its kernels before a capture.
        common = cupy.get_default_memory_pool().total_bytes()
        with ctx.capture() as graph, cupy.cuda.Stream.from_external(graph.stream):
            y = (x + 1) * 2 + 3
        print(cupy.get_default_memory_pool().total_bytes() - common)
        cupy.get_default_memory_pool().free_all_blocks()
        others = [cupy.zeros(1 << 18) for _ in range(10)]
        graph.launch()
        print(y[0], any(other.any() for other in others), cupy.get_default_memory_pool().used_bytes() >> 21)
    """
    assert in_child(script).splitlines() == ["0", "7.0 False 11"]
