"""The kernels of torch.compile are checked, on a GPU."""

import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from rawcuda.debug.mode.tally import TALLY
from tests.debug.libraries.cases.support import line_marked, reported


def test_generated_kernels_are_checked_forward_and_backward():
    def loss(x):
        return (x.sin() * 2).softmax(1).square().sum()

    x, before = torch.randn(8, 100, device="cuda", requires_grad=True), TALLY.checked
    result = torch.compile(loss)(x)
    after_forward = TALLY.checked
    assert_close(torch.autograd.grad(result, x), torch.autograd.grad(loss(x), x))
    assert before < after_forward < TALLY.checked
    assert [key for key in TALLY.unchecked if key[1].startswith("triton_")] == []


@triton.jit
def _fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)


def test_a_mistake_inside_a_compiled_function_names_that_function():
    @torch.compile  # compiled
    def ones(x):
        _fill[(1,)](out := torch.empty_like(x), 128)
        return out + x

    with reported("out_of_bounds", "kernel _fill", "float32[100]", f"{line_marked(__file__, 'compiled')}\n"):
        ones(torch.zeros(100, device="cuda"))
