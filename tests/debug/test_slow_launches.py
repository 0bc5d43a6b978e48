"""A launch that outlasts `launch_wait_ms` returns, so that the program's timeouts hold."""

import numpy as np
import pytest

import rawcuda
from tests.debug.support import caught
from tests.support import load, once


@pytest.mark.parametrize("races", [False, True])
def test_a_timeout_names_the_kernel_and_a_later_wait_reports_on_it(checking, races):
    ctx = checking(launch_wait_ms=20, races=races)
    kernels, flag, x = load(ctx, "bounds").kernels, ctx.pinned(1, np.int32), ctx.upload(np.zeros(4, np.int32))
    spin, poke, stream = kernels["spin"], kernels["poke"], ctx.create_stream()
    flag[0], gate = 0, ctx.as_buffer(flag)
    try:
        spin.launch(gate, x, 4, grid=1, block=1)
        once(poke, x, 1, stream=stream)
        with pytest.raises(
            rawcuda.WaitTimeoutError, match=r"kernel spin.*; it was launched at tests/debug/test_slow"
        ):
            ctx.synchronize(timeout=0.05)
    finally:
        flag[0] = 1
    kind, text = caught(ctx.synchronize)
    assert (kind, text.startswith("kernel spin, block (0, 0, 0)")) == ("out_of_bounds", True)
    assert x.download().tolist() == [0, 7, 0, 0]
    assert caught(once, poke, x, 4)[1].startswith("kernel poke")
