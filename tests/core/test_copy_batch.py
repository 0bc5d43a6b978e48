"""Many copies in one call."""

from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from tests.support import only_gpu, refused

BATCH = "cuMemcpyBatchAsync"


def blocks(ctx):
    sources = [ctx.upload(np.full(length, length, np.int16)) for length in (3, 0, 700, 1)]
    return [ctx.zeros(source.shape, np.int16) for source in sources], sources


def assert_copied(targets):
    assert all((target.download() == len(target)).all() for target in targets)


@pytest.mark.parametrize("has_batches", [True, False])
def test_a_batch_is_one_call_if_the_driver_has_it(spy, has_batches):
    if has_batches and not rawcuda.raw.load().supports(f"{BATCH}_v12080"):
        pytest.skip("needs a driver for CUDA 12.8")
    spy.missing = set() if has_batches else {BATCH}
    with rawcuda.Context(driver=spy) as ctx:
        targets, sources = blocks(ctx)
        spy.calls.clear()
        ctx.copy_batch(targets, sources)
        ctx.copy_batch([], [])
        copies = [name for name in spy.calls if name.startswith("cuMemcpy")]
        assert copies == ([BATCH] if has_batches else ["cuMemcpyDtoDAsync"] * 3)
        assert_copied(targets)


@given(
    st.lists(
        st.tuples(*[st.integers(0, 30)] * 2, st.integers(0, 5), st.sampled_from([1, 1, 1, 2])), max_size=5
    )
)
def test_the_result_is_that_of_a_loop(ctx, copies):
    expected = np.arange(40, dtype=np.int32)
    pairs = [
        [slice(start, start + count * step, step) for start in starts] for *starts, count, step in copies
    ]
    with ctx.upload(expected) as buffer:
        ctx.copy_batch([buffer[to] for to, _ in pairs], [buffer[start] for _, start in pairs])
        for to, start in pairs:
            expected[to] = expected[start].copy()
        np.testing.assert_array_equal(buffer.download(), expected)


def test_the_default_stream_takes_a_batch_too(ctx):
    targets, sources = blocks(ctx)
    ctx.copy_batch(targets, sources, stream=ctx.wrap_stream(0))
    assert_copied(targets)


def test_the_order_of_axes_is_respected(ctx):
    data = np.arange(6.0).reshape(2, 3)
    targets = [ctx.alloc((2, 3), float, order=order) for order in "CF"]
    for order in "CF":
        ctx.copy_batch(targets, [ctx.upload(data, order=order)] * 2)
        assert all((target.download() == data).all() for target in targets)


def test_pinned_arrays_are_copied_in_stream_order_and_kept_alive(ctx, latch):
    stream, device, back = ctx.create_stream(), ctx.alloc((2, 5), np.int32), ctx.pinned((2, 5), np.int32)
    (there := ctx.pinned((2, 5), np.int32))[:] = back[:] = 0
    with latch.holding(stream):
        ctx.copy_batch([device[1], device[0]], list(there), stream=stream)
        ctx.copy_batch(list(back), [device[0], device[1]], stream=stream)
        there[:] = [[1], [2]]
        del there
    stream.synchronize()
    assert back[:, 0].tolist() == [2, 1]


def test_a_graph_records_a_batch_and_keeps_its_buffers(ctx):
    targets, sources = blocks(ctx)
    with ctx.capture() as graph:
        ctx.copy_batch(targets, sources)
    del sources
    ctx.synchronize()
    assert not targets[0].download().any()
    graph.launch()
    assert_copied(targets)


@only_gpu
@pytest.mark.parametrize("stream", [None, "current"])
@pytest.mark.parametrize("is_on_side_stream", [False, True])
def test_pytorch_tensors(ctx, torch, stream, is_on_side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if is_on_side_stream else None):
        source = torch.arange(40.0, device="cuda").reshape(4, 10)
        target, host = torch.zeros_like(source), torch.zeros(10).pin_memory()
        ctx.copy_batch([target[3], target[0], host], [source[0] * 2, source[1], source[2]], stream=stream)
        ctx.synchronize()
        assert (target[:, 1].tolist(), host[1].item()) == ([11, 0, 0, 2], 21)


@only_gpu
def test_a_lazy_tensor_is_refused_even_after_a_plain_one_like_it(ctx, torch):
    plain = torch.ones(4, device="cuda")
    with refused(rawcuda.ArgumentError, "sources[0] got a Tensor that is lazily negated"):
        ctx.copy_batch([plain], [torch._neg_view(plain)])


def test_the_values_of_a_mapping_and_other_sequences_are_taken(ctx):
    targets, sources = blocks(ctx)
    ctx.copy_batch(dict(enumerate(targets)).values(), deque(sources))
    np.testing.assert_equal(*([each.download() for each in side] for side in (targets, sources)))


def test_a_mistake_is_named_and_nothing_is_copied(ctx, other_ctx):
    targets, sources = blocks(ctx)
    (read_only := ctx.pinned(1, np.int16)).flags.writeable = False
    for to, start, message in [
        (targets, sources[:3], "got 4 targets and 3 sources"),
        (targets[0], sources, "targets is a list of arrays, got a Buffer"),
        (targets, [*sources[:3], sources[0]], "cannot copy sources[3], int16[3], to int16[1]"),
        (targets, [*sources[:3], 7], "sources[3] takes a device array or a pinned one, got the int 7"),
        (targets, [*sources[:3], np.int16([1])], "sources[3] got a host array (int16[1]) that is not pinned"),
        (targets, [*sources[:3], other_ctx.alloc(1, np.int16)], "of another context"),
        ([*targets[:3], read_only], sources, "targets[3] got a read-only array (int16[1])"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            ctx.copy_batch(to, start)
    assert not targets[0].download().any()


def test_it_works_in_debug_mode(debugged):
    targets, sources = blocks(debugged)
    debugged.copy_batch(targets, sources)
    assert_copied(targets)
