"""The primary context, shared with the real PyTorch."""

from tests.support import in_child, needs_package, only_gpu


@only_gpu
@needs_package("torch")
def test_a_kernel_on_a_pytorch_tensor(cu):
    in_child("""
        import torch
        tensor = torch.zeros(1, dtype=torch.int32, device="cuda")
        with rawcuda.Context() as ctx:
            assert rawcuda.Context.current().handle == ctx.handle
            buffer = ctx.wrap(tensor.data_ptr(), tensor.shape, np.int32, owner=tensor)
            once(load(ctx, "timing").kernels["store"], buffer, 5)
            assert (tensor + 1).item() == 6  # the default stream waits for ours
        assert (tensor + 2).item() == 7
    """)
