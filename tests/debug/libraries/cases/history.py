"""The history of calls, with the real relay and a stand-in for CUPTI. The CPU driver answers queries."""

import ctypes
import multiprocessing
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import rawcuda
from rawcuda import raw
from rawcuda.debug.libraries import summary
from rawcuda.debug.libraries.history import cupti
from rawcuda.debug.libraries.history.allocators import Allocator, AllocatorEvent
from rawcuda.debug.libraries.history.records import HISTORY
from rawcuda.debug.mode.places import Place
from tests.debug.libraries import fake_cupti
from tests.debug.libraries.cases.support import line_marked

line, INVALID_VALUE = partial(line_marked, __file__), raw.CUDA_ERROR_INVALID_VALUE
raw.loader.DRIVERS["cuda"] = raw.loader.DRIVERS["cpu"]
fake_cupti.__name__ = "cupy.driver"  # Reports then skip its frames, as they do a real library's.
fake = fake_cupti.FakeCupti()
assert cupti.subscribe(fake) == ""


def test_explain_follows_an_address_through_its_lives():
    fake.allocate(address := 0x7A00_0000_0000, 1000)  # first
    found = rawcuda.explain(address + 8)
    assert (found.kind, found.offset, found.nbytes) == ("device", 8, 1000)
    assert found.text.endswith(f"{line('first')} in context 1"), found
    assert "allocated by ctypes at" in found.text
    fake.call("cuMemFree", address)  # freed
    assert (rawcuda.explain(address).kind, line("freed") in rawcuda.explain(address).text) == ("freed", True)
    fake.allocate(address, 2000)  # second
    now, before = rawcuda.explain(address).text.split(". Before that")
    assert (line("second") in now, line("freed") in before) == (True, True)


def test_explain_follows_an_array_inside_an_allocation(monkeypatch):
    events, starts, address = [], [], 0x7A10_0000_0000
    monkeypatch.setitem(HISTORY.allocators, "ctypes", Allocator(lambda _: events, lambda: starts.append(1)))
    fake.allocate(address, 4096)
    fake.allocate(address + 4096, 4096)
    assert (rawcuda.explain(address).nbytes, starts) == (4096, [1])
    for is_free, nbytes, expected in [
        (True, 512, ("freed", 512, "which was freed at a.py:0. It is")),
        (False, 100, ("device", 100, "which was allocated at a.py:1. It is")),
        (True, 512, ("freed", 100, "which was allocated at a.py:1 and freed at a.py:2. It is")),
    ]:
        events.append(AllocatorEvent(address, nbytes, is_free, Place("a.py", len(events), "")))
        found = rawcuda.explain(address)
        assert (found.kind, found.nbytes, expected[2] in found.text) == (*expected[:2], True), found


def test_pitched_and_mapped_memory():
    address, pointer = 0x7B00_0000_0000, ctypes.pointer
    fake.call("cuMemAllocPitch", pointer(raw.CUdeviceptr(address)), pointer(ctypes.c_size_t(512)), 80, 3, 4)
    for offset in (1 << 21, 2 << 21):
        fake.call("cuMemMap", address + offset, 1 << 21)
    fake.call("cuMemUnmap", address + (1 << 21), 2 << 21)
    found = [rawcuda.explain(address + offset) for offset in (0, 1 << 21, 2 << 21)]
    assert [(one.kind, one.nbytes) for one in found] == [("device", 1536), *[("freed", 1 << 21)] * 2]


def test_a_stale_pointer_is_explained_once_for_each_line(says):
    fake.allocate(address := 0x7C00_0000_0000, 64)  # stale made
    fake.call("cuMemFree", address)  # stale freed
    for _ in range(2):
        fake.call("cuMemsetD8", address, 0, 8, status=INVALID_VALUE)  # stale used
    printed = says(
        f"cuMemsetD8(dstDevice={address:#x}, uc=0, N=8)", *map(line, ["stale made", "stale freed"])
    )
    assert printed.count(f"{line('stale used')}, failed with CUDA_ERROR_INVALID_VALUE") == 1


def test_a_truncated_pointer_in_a_2d_copy(says):
    fake.allocate(address := 0x7D00_1234_0000, 64)
    copy = raw.CUDA_MEMCPY2D(WidthInBytes=8, Height=1, srcDevice=address, dstDevice=address % 2**32)
    fake.call("cuMemcpy2D", ctypes.pointer(copy), status=INVALID_VALUE)
    says("dstDevice is", f"low 32 bits of {address:#x}")


def test_failures_that_libraries_expect_get_no_report(says):
    fake.call("cuPointerGetAttribute", status=INVALID_VALUE)
    fake.call("cuStreamQuery", status=raw.CUDA_ERROR_NOT_READY)
    fake.allocate(0, 1 << 50, status=raw.CUDA_ERROR_OUT_OF_MEMORY)
    assert says() == ""


def test_every_function_can_fail_without_harm(says):
    for name in fake_cupti.DECLARATIONS:
        fake.call(name, status=INVALID_VALUE)
    assert "Traceback" not in says("rawcuda: cuLaunchKernelEx(", "rawcuda: cuMemcpyBatchAsync(")


def test_the_wrong_context_and_a_destroyed_one(says):
    fake.change_context(cupti.CONTEXT_CREATED, other := 0x2000)  # context made
    fake.call("cuStreamCreate", ctypes.pointer(raw.CUstream(0x50)), context=other)
    fake.allocate(address := 0x7E00_0000_0000, 64, context=other)
    fake.call("cuEventRecord", 0x60, 0x50, status=raw.CUDA_ERROR_INVALID_HANDLE)
    says("hStream belongs to context 2", line("context made"), "this thread's current context is context 1")
    fake.change_context(cupti.CONTEXT_DESTROY_STARTING, other)  # context destroyed
    fake.allocate(0, 8, context=other, status=raw.CUDA_ERROR_CONTEXT_IS_DESTROYED)
    says("This thread's current context is context 2", line("context destroyed"))
    fake.call("cuMemFree", address, status=INVALID_VALUE)
    says("destroyed with its context", line("context destroyed"))


def test_a_thread_with_no_context(says):
    def allocate():
        fake.allocate(0, 8, context=0, status=raw.CUDA_ERROR_INVALID_CONTEXT)  # on a thread

    with ThreadPoolExecutor(1, "worker") as pool:
        pool.submit(allocate).result()
        says("No context is current on this thread (worker_0)", line("on a thread"))


def test_a_fork_is_noted_only_after_cuda_has_started():
    def notes_after_fork():
        (child := multiprocessing.get_context("fork").Process(target=HISTORY.catch_up)).start()  # fork
        child.join()
        return summary.text("")

    assert "forked" not in notes_after_fork()
    fake.call("cuInit")  # start
    assert re.search(
        f"forked at .*{line('fork')}, after .* by ctypes at .*{line('start')}", notes_after_fork()
    )


def test_a_caller_that_has_the_gil():
    arguments = fake.prepare("cuMemAlloc", ctypes.pointer(raw.CUdeviceptr(address := 0x7F10_0000_0000)), 8)
    fake.with_gil(*arguments)  # with the GIL
    assert line("with the GIL") in rawcuda.explain(address).text


def test_a_caller_goes_on_while_another_thread_keeps_the_gil_until_it_does(tmp_path):
    """This is the deadlock that a callback in Python would have. The thread is a library's own."""
    source = """
        typedef struct { void (*callback)(void*, int, int, void*); long domain, id; void* data; } Work;
        void* run(Work* work) { work->callback(0, work->domain, work->id, work->data); return 0; }
        int start_and_join(Work* work) {
            pthread_t thread;
            return pthread_create(&thread, 0, (void*)run, work) || pthread_join(thread, 0);
        }
    """
    (tmp_path / "library.c").write_text(f"#include <pthread.h>\n{source}")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libmine.so", "library.c"], cwd=tmp_path, check=True)
    for offset, load, place in [(0, ctypes.PyDLL, "an unknown line"), (8, ctypes.CDLL, line("native"))]:
        address = 0x7F20_0000_0000 + offset
        _, domain, number, data = fake.prepare("cuMemAlloc", ctypes.pointer(raw.CUdeviceptr(address)), 8)
        callback, data_address = (ctypes.cast(one, ctypes.c_void_p) for one in (fake.without_gil, data))
        work = (ctypes.c_void_p * 4)(callback, domain, number, data_address)
        assert load(tmp_path / "libmine.so").start_and_join(work) == 0  # native
        text = rawcuda.explain(address).text
        assert ("allocated by libmine at" in text, place in text) == (True, True), text


def test_many_threads_lose_no_call():
    def allocate(first):
        for address in range(first, first + 200 * 8, 8):
            fake.allocate(address, 8)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(allocate, [0x7F30_0000_0000 + (number << 20) for number in range(4)]))
    assert len(HISTORY.allocations_near(0x7F30_0000_0000, 1 << 23)) == 800


def test_a_fault_lists_the_last_launches_once(says):
    for _ in range(3):
        fake.call("cuLaunchKernel", symbol=b"_Z5scaleIfEvPT_")  # scale
    fake.call("cuGraphLaunch")  # graph
    for _ in range(2):
        fake.call("cuStreamQuery", status=raw.CUDA_ERROR_ILLEGAL_ADDRESS)
    printed = says("    scale, at", f"{line('scale')}, 3 times\n    a graph, at", line("graph"))
    assert printed.count("has faulted") == 1
    counted = "Did not check 3 launches, because the library does not hand over the kernel's PTX: scale\n"
    assert counted in summary.text("")
