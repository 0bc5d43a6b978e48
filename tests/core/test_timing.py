"""`rawcuda.measure`. The kernel here runs for a stated time, so the right answer is known."""

import time

import numpy as np
import pytest

import rawcuda
from rawcuda.core import timing
from tests.support import needs_package, only_gpu, refused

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
def test_work_on_a_stream_that_is_not_timed_gives_a_warning(ctx):
    with pytest.warns(RuntimeWarning, match="queued no work on the streams that were timed"):
        rawcuda.measure(lambda: None)


@only_gpu
@needs_package("torch")
@pytest.mark.parametrize("how", ["default", "current", "named"])
def test_pytorchs_streams(ctx, how):
    import torch

    stream = torch.cuda.default_stream() if how == "default" else torch.cuda.Stream()
    spin = spinner(ctx, 2 * MILLISECOND, stream)
    with torch.cuda.stream(None if how == "named" else stream):
        assert rawcuda.measure(spin, stream=stream if how == "named" else None).min_ms > 1.9


@only_gpu
def test_cupys_current_stream_and_ours_are_timed_together(ctx):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert rawcuda.measure(spinner(ctx, 2 * MILLISECOND, stream)).min_ms > 1.9
        assert rawcuda.measure(spinner(ctx, 2 * MILLISECOND)).min_ms > 1.9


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
