"""Correct Triton kernels give PyTorch's results and no report, on either driver."""

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional
from torch.testing import assert_close
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.debug.libraries.cases import triton_kernels as kernels
from tests.debug.libraries.cases.support import checks

DEVICE = triton.runtime.driver.active.get_active_torch_device()


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def test_views_and_aliased_arguments():
    whole = random(3000)
    expected = whole.clone()
    expected[1000:2000] += expected[2000:]
    with checks(1):
        kernels.add[(8,)](whole[1000:2000], whole[1000:2000], whole[2000:], 1000, 128)
    assert torch.equal(whole, expected)


def test_a_table_of_addresses():
    tensors = [random(128), random(256)[128:]]
    kernels.fill_each[(2,)](torch.tensor([x.data_ptr() for x in tensors], device=DEVICE), 128)
    assert torch.cat(tensors).unique().tolist() == [1]


def test_an_empty_grid_launches_nothing():
    x = random(4)
    with checks(0):
        kernels.add[(0,)](x, x, x, 1000, 128)


def test_softmax_of_a_transposed_view():
    x, out = random(100, 6).T, random(6, 100)
    kernels.softmax[(6,)](out, x, *x.stride(), 100, 128)
    assert_close(out, x.softmax(1))


def test_layer_norm_forward_and_backward():
    x, weight, bias = inputs = [random(5, 200), random(200, seed=1), random(200, seed=2)]
    expected = functional.layer_norm(
        x.requires_grad_(), [200], weight.requires_grad_(), bias.requires_grad_()
    )
    out, d_out = torch.empty_like(x), random(5, 200, seed=3)
    kernels.layer_norm[(5,)](out, x, weight, bias, 200, 1e-5, 256)
    gradients = [torch.zeros_like(tensor) for tensor in inputs]
    kernels.layer_norm_backward[(5,)](*gradients, d_out, x, weight, 200, 1e-5, 256)
    assert_close([out, *gradients], [expected, *torch.autograd.grad(expected, inputs, d_out)])


def test_atomics():
    x = (random(1000).abs() * 5).int()
    counts, largest = x.new_zeros(int(x.max()) + 1), x.new_zeros(1)
    kernels.histogram[(4,)](counts, largest, x, 1000, 256)
    assert (counts.tolist(), largest.item()) == (x.bincount().tolist(), x.max().item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_products(dtype):
    a, b, c = random(72, 80, dtype=dtype), random(80, 48, dtype=dtype, seed=1), random(72, 48)
    with checks(1):
        kernels.product[(2, 1)](c, a, b, 72, 48, 80, 64)
    assert_close(c, (a.double() @ b.double()).float(), atol=1e-4, rtol=1e-4)


def test_attention():
    q, k, v, out = (random(2, 80, 32, dtype=torch.float16, seed=seed) for seed in range(4))
    with checks(1):
        kernels.causal_attention[(2, 2)](out, q, k, v, 80, 32**-0.5, 32, 64)
    expected = functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    assert_close(out.float(), expected, atol=3e-3, rtol=3e-3)


@triton.jit
def _store_all(
    outs, absent, one, flag, large, single, half: tl.float16, brain: tl.bfloat16, double: tl.float64
):
    integers, floats = outs
    tl.store(integers + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, large, flag + one))
    tl.store(floats, single)
    tl.store(floats + 1, half)
    tl.store(floats + 2, brain)
    tl.store(floats + 3, double)


def test_every_kind_of_argument():
    integers, floats = torch.zeros(2, dtype=torch.int64, device=DEVICE), random(4, dtype=torch.float64)
    with checks(1):
        _store_all[(1,)]((integers, floats), None, 1, True, -(2**40), 1.5, -2.25, 3.5, 0.1)
    assert (integers.tolist(), floats.tolist()) == ([-(2**40), 2], [1.5, -2.25, 3.5, 0.1])


@triton.jit
def _double_tile(source, out):
    target = tl.make_tensor_descriptor(out, [16, 32], [32, 1], [16, 32])
    target.store([0, 0], 2 * source.load([16, 0]))


def test_tensor_descriptors():
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=DEVICE))
    x, out = random(32, 32), random(16, 32, seed=1)
    with checks(1):
        _double_tile[(1,)](TensorDescriptor.from_tensor(x, [16, 32]), out)
    assert torch.equal(out, 2 * x[16:])


@triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], ["n"], reset_to_zero=["total"])
@triton.jit
def _total(total, x, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + index, index < n, 0.0)))


def test_autotuning():
    x, total = random(1000), torch.zeros(1, device=DEVICE)
    _total[lambda config: (triton.cdiv(1000, config["BLOCK"]),)](total, x, 1000)
    assert_close(total[0], x.sum(), atol=1e-3, rtol=0)


def test_launch_hooks_are_still_called():
    names, x, hooks = [], random(1000), triton.knobs.runtime.launch_exit_hook
    hooks.add(hook := lambda metadata: names.append(metadata.get()["name"]))
    try:
        kernels.add[(8,)](x, x, x, 1000, 128)
    finally:
        hooks.remove(hook)
    assert names == ["add"]


def test_do_bench_gives_a_time():
    x = random(1000)
    assert triton.testing.do_bench(lambda: kernels.add[(8,)](x, x, x, 1000, 128), warmup=1, rep=1) > 0
