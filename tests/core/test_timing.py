"""`rawcuda.measure`. The kernel here runs for a stated time, so the right answer is known."""

import time

import numpy as np
import pytest

import rawcuda
from rawcuda.core import timing
from tests.support import in_child, needs_package, only_gpu, refused

MILLISECOND = 10**6


@pytest.fixture(autouse=True)
def _be_quick(monkeypatch):
    monkeypatch.setattr(timing, "_MEASURE_SECONDS", 0)
    monkeypatch.setattr(timing, "_WARMUP_SECONDS", 0)


def spinner(ctx, nanoseconds, stream=None):
    kernel = ctx.load(timing._DELAY_PTX.encode()).kernels["rawcuda_delay"]
    return lambda: kernel.launch(nanoseconds, grid=1, block=1, stream=stream)


@pytest.mark.parametrize("where", ["default", "named", "non-blocking"])
def test_the_time_is_the_kernels(ctx, where):
    stream = {"named": ctx.stream, "non-blocking": ctx.create_stream(non_blocking=True)}.get(where)
    result = rawcuda.measure(spinner(ctx, 3 * MILLISECOND, stream), stream=stream)
    assert 2.9 < result.min_ms <= result.median_ms <= result.max_ms
    assert (result.min_ms <= result.mean_ms <= result.max_ms, result.runs) == (True, 5)


@only_gpu
def test_time_in_python_is_not_taken_for_the_devices(ctx):
    spin = spinner(ctx, 0)
    result = rawcuda.measure(lambda: (spin(), time.sleep(0.02), spin()))
    assert (result.min_ms < 20, result.includes_host_time) == (True, False)


def test_a_function_that_waits_for_the_device_is_reported(ctx):
    spin, buffer = spinner(ctx, MILLISECOND), ctx.zeros(1, np.int32)
    result = rawcuda.measure(lambda: (spin(), buffer.download()))
    assert (result.min_ms > 0.9, result.includes_host_time) == (True, True)


def test_debug_mode_waits_for_each_launch(debugged):
    result = rawcuda.measure(spinner(debugged, MILLISECOND), stream=debugged.stream, runs=3)
    assert (result.min_ms > 0.9, result.includes_host_time) == (True, True)


@pytest.mark.parametrize("runs", [1, 130])
def test_without_a_warmup_the_number_of_calls_is_exact(ctx, runs):
    spin, calls = spinner(ctx, 0), []
    result = rawcuda.measure(lambda: calls.append(spin()), runs=runs, warmup=False)
    assert len(calls) == result.runs == runs


def test_late_batches_are_left_out_unless_they_are_the_rule():
    quick, slow = timing._Batch(10, 1.0, 0, is_late=False), timing._Batch(30, 6.0, 0, is_late=False)
    late = timing._Batch(10, 90.0, 0, is_late=True)
    assert timing._summarize([quick, late, slow]) == pytest.approx((0.15, 0.175, 0.1, 0.2, 50, False))
    assert timing._summarize([quick, late, late]) == pytest.approx((9, 18.1 / 3, 0.1, 9, 30, True))


@only_gpu
def test_a_function_that_queues_nothing_gives_a_warning(ctx):
    with pytest.warns(RuntimeWarning, match="queued no work on the streams that were timed"):
        rawcuda.measure(lambda: None)


@only_gpu
@needs_package("torch")
def test_pytorchs_and_cupys_streams(cu):
    """A child does this, because both libraries leave a context current."""
    in_child("""
        import torch
        from importlib.util import find_spec
        from rawcuda.core.timing import _DELAY_PTX
        ctx = rawcuda.Context()
        spin = ctx.load(_DELAY_PTX.encode()).kernels["rawcuda_delay"]

        def is_timed(where, **options):
            launch = spin.prepare(grid=1, block=1, stream=where)
            return rawcuda.measure(lambda: launch(2_000_000), runs=3, **options).min_ms > 1.9

        assert is_timed(torch.cuda.default_stream())
        assert is_timed(side := torch.cuda.Stream(), stream=side)
        with torch.cuda.stream(side):
            assert is_timed(side) and is_timed(ctx.stream) and is_timed(side, stream="current")
        with pytest.warns(RuntimeWarning, match="queued no work"):
            rawcuda.measure(lambda: once(spin, 10_000, stream=side), runs=3)
        if find_spec("cupy"):
            import cupy
            with cupy.cuda.Stream(non_blocking=True) as stream:
                assert is_timed(stream)
    """)


def test_a_capture_is_refused_and_survives(ctx):
    buffer = ctx.zeros(1, np.int32)
    with ctx.capture() as graph:
        for stream in (None, ctx.stream):
            with refused(rawcuda.CudaError, "capture"):
                rawcuda.measure(lambda: buffer.fill(1), stream=stream)
        buffer.fill(2)
    graph.launch()
    assert buffer.download() == 2


def test_mistakes(ctx):
    with refused(rawcuda.ArgumentError, "measure takes a function with no parameters, got None"):
        rawcuda.measure(None)
    for runs in (0, 1.5, "3"):
        with refused(rawcuda.ArgumentError, "runs takes an integer from 1"):
            rawcuda.measure(print, runs=runs)
    with refused(rawcuda.ArgumentError, "stream is a Stream"):
        rawcuda.measure(print, stream="side")
    with refused(ZeroDivisionError, "division"):
        rawcuda.measure(lambda: 1 / 0, warmup=False)
