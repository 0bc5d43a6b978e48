"""The mistakes of Triton kernels are reported on either driver. These need `--rawcuda-check=all`."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import rawcuda
from tests.debug.libraries.cases import triton_kernels as kernels
from tests.debug.libraries.cases.support import checks, line_marked, reasons_for, reported

DEVICE = triton.runtime.driver.active.get_active_torch_device()
only_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="is for the GPU")
only_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="is for the CPU driver")
line, zeros = partial(line_marked, __file__), partial(torch.zeros, device=DEVICE)


@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)  # no mask


def test_a_missing_mask_is_reported_and_spares_the_neighbour():
    x, neighbour = zeros(1000), zeros(1000)
    phrases = "kernel fill", "past the end of argument out, a Tensor of float32[1000]", "1,048 accesses"
    with reported("out_of_bounds", *phrases, f"{line('no mask')})", f"{line('overrun')}\n"):
        fill[(16,)](x, 128)  # overrun
    assert (x.sum().item(), neighbour.sum().item()) == (1000, 0)


def test_a_view_is_its_own_object():
    with reported("out_of_bounds", "a Tensor of float32[64]"):
        fill[(1,)](zeros(1024)[:64], 128)
    with reported("out_of_bounds", "between the elements of a view"):
        fill[(1,)](zeros(1024)[::2], 128)


def test_every_configuration_of_an_autotuned_kernel_is_checked():
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], [])(fill)
    with reported("out_of_bounds", f"{line('tuned')}\n"):
        tuned[(1,)](zeros(128))  # tuned


def test_another_thread_is_checked():
    x = zeros(100)
    with reported("out_of_bounds"), ThreadPoolExecutor(1) as pool:
        pool.submit(fill[(1,)], x, 128).result()


@triton.jit
def _unsafe_count(counter):
    tl.store(counter, tl.load(counter) + 1)  # no atomic


@only_cpu
def test_a_race_between_programs():
    with reported("race", line("no atomic")):
        _unsafe_count[(4,)](zeros(1))


@triton.jit(debug=True)
def _insist(x):
    tl.device_assert(tl.load(x) > 0, "x is positive")


@only_cpu
def test_a_failed_assertion():
    with reported("other", "the assertion `x is positive` failed"):
        _insist[(1,)](zeros(1))


@only_cpu
def test_an_overrun_through_a_table_of_addresses():
    x = zeros(100)
    with reported("out_of_bounds", "past the end of registered host memory (400 bytes"):
        kernels.fill_each[(1,)](torch.tensor([x.data_ptr()]), 128)


@triton.jit
def _spin(flag):
    while tl.load(flag, volatile=True) == 0:
        pass


@only_cpu
def test_an_interrupted_kernel_does_not_hold_up_the_next():
    _spin[(1,)](zeros(1) + 1)
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        _spin[(1,)](zeros(1))
    fill[(1,)](x := zeros(128), 128)
    assert x.sum() == 128


@only_cpu
def test_tensors_that_wrap_overlapping_parts_of_one_array():
    array = torch.ones(1504).numpy()
    low, high, out = torch.from_numpy(array[:1000]), torch.from_numpy(array[504:]), zeros(1000)
    kernels.add[(8,)](out, low, high, 1000, 128)
    assert out.sum() == 2000


@only_cpu
def test_a_tensor_with_no_host_memory_is_refused():
    with pytest.raises(rawcuda.ArgumentError, match="argument out of fill is on meta"):
        fill[(1,)](torch.empty(128, device="meta"), 128)


@only_gpu
def test_a_launch_stays_on_the_current_stream():
    x, stream = zeros(1000), torch.cuda.Stream()
    kernels.add[(8,)](x, x, x, 1000, 128)
    with torch.cuda.stream(stream), checks(1):
        torch.cuda._sleep(50_000_000)
        x.fill_(2)
        kernels.add[(8,)](x, x, x, 1000, 128)
        assert x.sum() == 4000


@only_gpu
def test_a_captured_launch_is_replayed_and_counted_as_unchecked():
    x, graph = zeros(1000) + 1, torch.cuda.CUDAGraph()
    kernels.add[(8,)](x, x, x, 1000, 128)
    with checks(0), torch.cuda.graph(graph):
        kernels.add[(8,)](x, x, x, 1000, 128)
    graph.replay()
    graph.replay()
    assert (x.sum(), ["captured" in reason for reason in reasons_for("add")]) == (8000, [True])


@only_gpu
def test_a_kernel_with_much_shared_memory():
    a, c = zeros(256, 256, dtype=torch.float16) + 1, zeros(256, 256)
    with checks(1):
        compiled = kernels.product[(2, 2)](c, a, a, 256, 256, 256, 128, num_stages=5, num_warps=8)
    assert (compiled.metadata.shared > 48 << 10, c.unique().tolist()) == (True, [256])
