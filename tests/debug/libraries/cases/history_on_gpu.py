"""The real CUPTI reports the real libraries' calls. The last test ends the process's use of CUDA."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy
import numpy as np
import pytest
import torch
from cupy.cuda import runtime

import rawcuda
from rawcuda.debug.libraries import summary
from rawcuda.debug.libraries.history.records import HISTORY
from tests.debug.libraries.cases.support import line_marked

line, libcuda = partial(line_marked, __file__), ctypes.CDLL("libcuda.so.1")
EMPTY_KERNEL = b".version 8.0\n.target sm_50\n.address_size 64\n.visible .entry k() { ret; }"


def test_ordinary_work_gets_no_report_and_is_counted(capfd):
    x = torch.ones(64, 64, device="cuda", requires_grad=True)
    (x @ x).sum().backward()
    assert x.grad.cpu().pin_memory().sum() == cupy.full(4096, 128.0).sum().get()
    assert "does not hand over the kernel's PTX" in summary.text("")
    assert capfd.readouterr().err == ""


def test_explain_names_the_library_and_the_lines():
    x = torch.empty(64 << 20, device="cuda")  # tensor
    found = rawcuda.explain(address := x.data_ptr() + 8)
    assert (found.kind, f"allocated by PyTorch at {os.path.relpath(__file__)}" in found.text) == (
        "device",
        True,
    )
    assert f"{line('tensor')} in context {found.context} " in found.text
    del x
    torch.cuda.empty_cache()  # emptied
    found = rawcuda.explain(address)
    assert (found.kind, found.offset, line("emptied") in found.text) == ("freed", 8, True), found


@pytest.mark.parametrize("make", [partial(torch.empty, device="cuda"), partial(cupy.empty, dtype="f")])
def test_explain_follows_an_array_inside_its_allocators_block(make):
    make(1 << 16)
    HISTORY.catch_up()
    x = make(1000)  # array
    address = rawcuda.explain(x).address
    found = rawcuda.explain(address + 8)
    assert (found.kind, found.offset, f"{line('array')}. It is" in found.text) == ("device", 8, True), found
    del x  # deleted
    found = rawcuda.explain(address)
    assert (found.kind, f"{line('array')} and freed at" in found.text) == ("freed", True), found
    assert (found.nbytes, line("deleted") in found.text) == (4000, True), found


def test_a_stale_pointer(says):
    address = runtime.malloc(32 << 20)  # malloc
    runtime.free(address)  # free
    with pytest.raises(runtime.CUDARuntimeError):
        runtime.memset(address, 0, 8)  # stale
    says("called by CuPy", line("stale"), "CUDA_ERROR_INVALID_VALUE", line("malloc"), line("free"))


def test_a_truncated_pointer(says):
    x = cupy.empty(1 << 20)
    assert libcuda.cuMemsetD8_v2(ctypes.c_uint64((x.data.ptr + 8192) % 2**32), 0, ctypes.c_size_t(1))
    says("called by ctypes", f"low 32 bits of {x.data.ptr + 8192:#x}")


def test_a_thread_with_no_context(says):
    with ThreadPoolExecutor(1, "worker") as pool:
        assert pool.submit(libcuda.cuMemAlloc_v2, ctypes.byref(ctypes.c_uint64()), 8).result()
        says("CUDA_ERROR_INVALID_CONTEXT", "No context is current on this thread (worker_0)")


def test_the_wrong_context_and_a_destroyed_one(says):
    cupy.ones(1)
    context, module, kernel, address = (ctypes.c_void_p() for _ in range(4))
    assert not libcuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0)  # second context
    assert not libcuda.cuModuleLoadData(ctypes.byref(module), EMPTY_KERNEL)
    assert not libcuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"k")
    assert not libcuda.cuMemAlloc_v2(ctypes.byref(address), 64)
    assert not libcuda.cuCtxPopCurrent_v2(None)
    assert libcuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    says("f belongs to context", line("second context"), "but this thread's current context is")
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(libcuda.cuCtxSetCurrent, context).result()
        assert not libcuda.cuCtxDestroy_v2(context)  # destroy
        assert pool.submit(libcuda.cuMemAlloc_v2, ctypes.byref(ctypes.c_uint64()), 8).result()
    says("CUDA_ERROR_CONTEXT_IS_DESTROYED", line("destroy"))
    assert libcuda.cuMemsetD8_v2(address, 0, ctypes.c_size_t(1))
    says("destroyed with its context by ctypes", line("destroy"))


def test_a_fork_is_noted():
    cupy.ones(1)
    if not (child := os.fork()):  # fork
        os._exit(libcuda.cuInit(0))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == rawcuda.raw.CUDA_ERROR_NOT_INITIALIZED
    assert f"{line('fork')}, after CUDA was started by " in summary.text("")


def test_a_thread_that_waits_for_the_allocator_with_the_gil_causes_no_deadlock():
    def watch():
        while not is_done.is_set():
            torch.cuda.memory_allocated()

    is_done, before = threading.Event(), torch.cuda.memory_allocated()
    (watcher := threading.Thread(target=watch)).start()
    for _ in range(10):
        torch.empty(30 << 20, device="cuda")
        torch.cuda.empty_cache()
    is_done.set()
    watcher.join()
    assert torch.cuda.memory_allocated() == before


def test_a_fault_lists_the_last_launches(says):
    x = torch.ones(8, device="cuda")
    for _ in range(3):
        x.sin_()  # sine
    wild = cupy.ElementwiseKernel("uint64 p", "int32 q", "q = *(int*)p", "wild")
    wild(cupy.asarray(np.uint64([16])))  # wild
    with pytest.raises(RuntimeError, match="illegal"):
        torch.cuda.synchronize()
    says("ILLEGAL_ADDRESS", f"{line('sine')}, 3 times", "wild", f"{line('wild')}\n  Only a new process")
