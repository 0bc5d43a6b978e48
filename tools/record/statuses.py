"""Makes many driver calls, most of them invalid, and records the status of each.

`python -m tools.record.statuses` prints the answers as JSON. It must run in a process of its own, because it
ends with a kernel fault, after which the process cannot use CUDA.
"""

from __future__ import annotations

import ctypes
import json
import os
import warnings
from ctypes import c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

from rawcuda import KernelError, raw

HEADER = b".version 8.0\n.target sm_50\n.address_size 64\n"
MODULE = (
    HEADER
    + b"""
.visible .global .u32 _ZN3sim5coeffE;
.visible .entry store(.param .u64 to) { .reg .b64 a; ld.param.u64 a, [to]; st.global.u32 [a], 1; }
.visible .entry narrow() .maxntid 64 { ret; }
.visible .entry exact() .reqntid 32 { ret; }
.extern .func (.param .b64 block) malloc(.param .b64 size);
.visible .entry allocate(.param .u64 to) {
    .reg .b64 a, b; .param .b64 size; .param .b64 block;
    st.param.b64 [size], 16; call (block), malloc, (size);
    ld.param.b64 b, [block]; ld.param.u64 a, [to]; st.global.u64 [a], b;
}
"""
)
IMAGES = {
    "with CRLF": MODULE.replace(b"\n", b"\r\n"),
    "with a BOM": b"\xef\xbb\xbf" + MODULE,
    "with a non-ASCII comment": MODULE + "// é\n".encode(),
    "of a newer version": MODULE.replace(b"8.0", b"99.0"),
    "for a newer target": MODULE.replace(b"8.0", b"8.7").replace(b"sm_50", b"sm_120"),
    "that is empty": b"",
    "that is CUDA C": b"__global__ void k() {}",
    "that is cut short": MODULE[:-4],
    "with an unknown instruction": HEADER + b".entry k() { frob; }",
    "with an unknown modifier": HEADER + b".entry k() { .reg .b32 a; add.frob.u32 a, a, a; }",
    "with too few operands": HEADER + b".entry k() { .reg .b32 a; add.u32 a, a; }",
    "with a register of the wrong size": HEADER
    + b".entry k() { .reg .b32 a; .reg .b64 b; add.u32 a, a, b; }",
    "with an undeclared register": HEADER + b".entry k() { .reg .b32 r<2>; mov.u32 r2, 0; }",
    "with an undeclared label": HEADER + b".entry k() { bra away; }",
    "with an unresolved function": HEADER + b".extern .func g(); .entry k() { call g; }",
    "with 64 KiB of static shared memory": HEADER
    + b".entry k() { .shared .b8 s[65536]; st.volatile.shared.u8 [s], 0; }",
}


class StatusRecorder:
    """Collects statuses in `answers`. Its methods build on each other, so their order matters."""

    def __init__(self) -> None:
        self.cu = raw.load()
        self.answers: dict[str, str] = {}
        self.host = ctypes.create_string_buffer(8192)
        self.context, self.module, self.stream = raw.CUcontext(), raw.CUmodule(), raw.CUstream()
        self.memory = 0

    def record(self, situation: str, name: str, *arguments: Any) -> None:
        """Call a driver function, and record its status under its name and the situation."""
        try:
            status = getattr(self.cu.unchecked, name)(*arguments)
        except KernelError as error:  # Debug mode raises a kernel's fault instead of returning it.
            status = error.code
        self.answers[f"{name}: {situation}"] = raw.CUresult(status).name

    def alloc(self) -> int:
        self.cu.cuMemAlloc(address := raw.CUdeviceptr(), 1024)
        return address.value

    def function(self, name: bytes) -> raw.CUfunction:
        self.cu.cuModuleGetFunction(function := raw.CUfunction(), self.module, name)
        return function

    def launch(
        self,
        situation: str,
        function: Any,
        grid: int = 1,
        block: int = 1,
        shared_bytes: int = 0,
        stream: Any = None,
        *,
        to: int = 0,
    ) -> None:
        value = c_void_p(to or self.memory)
        table = (c_void_p * 1)(ctypes.addressof(value))
        self.record(
            situation, "cuLaunchKernel", function, grid, 1, 1, block, 1, 1, shared_bytes, stream, table, None
        )

    def record_start_up(self) -> None:
        self.record("before cuInit", "cuMemAlloc", raw.CUdeviceptr(), 8)
        self.record("before cuInit", "cuDeviceGetCount", c_int())
        self.record("before cuInit", "cuDriverGetVersion", c_int())
        self.record("with flags", "cuInit", 1)
        self.cu.cuInit(0)
        self.record("of no such device", "cuDeviceGet", c_int(), 99)
        self.record("of no such device", "cuDevicePrimaryCtxRetain", raw.CUcontext(), 99)
        self.record("of no such attribute", "cuDeviceGetAttribute", c_int(), 9999, 0)
        self.record("into NULL", "cuDeviceGetCount", None)
        self.record("never retained", "cuDevicePrimaryCtxRelease", 0)
        self.record("of an empty stack", "cuCtxPopCurrent", raw.CUcontext())
        self.record("of NULL", "cuCtxPushCurrent", None)
        self.record("of NULL", "cuCtxSetCurrent", None)
        self.cu.cuDevicePrimaryCtxRetain(self.context, 0)
        self.cu.cuCtxSetCurrent(self.context)
        self.cu.cuModuleLoadData(self.module, MODULE)
        self.cu.cuStreamCreate(self.stream, 0)
        self.memory = self.alloc()
        self.record("of the primary context", "cuCtxDestroy", self.context)

    def record_memory(self) -> None:
        memory, host, freed = self.memory, self.host, self.alloc()
        self.cu.cuMemFree(freed)
        for size in (0, 2**50):
            self.record(f"of {size} bytes", "cuMemAlloc", raw.CUdeviceptr(), size)
        self.record("of 3-byte elements", "cuMemAllocPitch", raw.CUdeviceptr(), c_size_t(), 80, 2, 3)
        self.record("of no rows", "cuMemAllocPitch", raw.CUdeviceptr(), c_size_t(), 80, 0, 4)
        places = {"freed": freed, "interior": memory + 8, "null": 0, "host": ctypes.addressof(host)}
        for kind, address in places.items():
            self.record(f"of a {kind} pointer", "cuMemFree", address)
            self.record(f"to a {kind} pointer", "cuMemsetD8", address, 0, 8)
            self.record(f"to a {kind} pointer", "cuMemcpyHtoD", address, host, 8)
            self.record(
                f"of a {kind} pointer", "cuMemGetAddressRange", raw.CUdeviceptr(), c_size_t(), address
            )
            self.record(f"of a {kind} pointer", "cuPointerGetAttribute", ctypes.byref(c_uint()), 2, address)
        self.record("past the end", "cuMemcpyHtoD", memory, host, 1025)
        self.record("past the end", "cuMemcpyDtoH", host, memory + 1, 1024)
        self.record("past the end", "cuMemcpyDtoD", memory + 1000, memory, 100)
        self.record("past the end", "cuMemsetD32", memory, 0, 257)
        self.record("of nothing to null", "cuMemcpyHtoD", 0, host, 0)
        self.record("from NULL", "cuMemcpyHtoD", memory, None, 8)
        self.record("misaligned", "cuMemsetD32", memory + 2, 0, 1)
        self.record("past the end", "cuMemsetD2D8", memory, 512, 0, 8, 3)
        self.record("of pageable memory", "cuMemFreeHost", host)
        self.record("of pageable memory", "cuMemHostUnregister", host)
        for situation, pitch, height in [
            ("as it should be", 16, 2),
            ("rows overlap", 4, 2),
            ("too tall", 512, 3),
        ]:
            copy = raw.CUDA_MEMCPY2D(
                srcMemoryType=1, srcHost=ctypes.addressof(host), srcPitch=16, Height=height
            )
            copy.dstMemoryType, copy.dstDevice, copy.dstPitch, copy.WidthInBytes = 2, memory, pitch, 8
            self.record(situation, "cuMemcpy2D", copy)

    def record_mappings(self) -> None:
        cu, by_descriptor = self.cu, raw.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        device = raw.CUmemLocation(raw.CU_MEM_LOCATION_TYPE_DEVICE, 0)
        properties = raw.CUmemAllocationProp(raw.CU_MEM_ALLOCATION_TYPE_PINNED, 0, device)
        cu.cuMemGetAllocationGranularity(granule := c_size_t(), properties, 0)
        size, handle, start = granule.value, c_ulonglong(), raw.CUdeviceptr()
        self.record("of half a granule", "cuMemCreate", handle, size // 2, properties, 0)
        self.record("of 1 PiB", "cuMemCreate", handle, 1 << 50, properties, 0)
        self.record("of a granule", "cuMemCreate", handle, size, properties, 0)
        self.record(
            "unasked", "cuMemExportToShareableHandle", ctypes.byref(c_int()), handle, by_descriptor, 0
        )
        self.record("of nothing", "cuMemAddressReserve", start, 0, 0, 0, 0)
        self.record("of two granules", "cuMemAddressReserve", start, 2 * size, 0, 0, 0)
        self.record("with nothing mapped", "cuMemSetAccess", start, size, raw.CUmemAccessDesc(device, 1), 1)
        self.record("outside a reservation", "cuMemMap", 1 << 44, size, 0, handle, 0)
        self.record("in a reservation", "cuMemMap", start, size, 0, handle, 0)
        self.record("over a mapping", "cuMemMap", start, size, 0, handle, 0)
        self.record("while mapped", "cuMemRelease", handle)
        self.record("from a mapping without access", "cuMemcpyDtoH", self.host, start, 8)
        self.record("to read", "cuMemSetAccess", start, size, raw.CUmemAccessDesc(device, 1), 1)
        self.record("from a read-only mapping", "cuMemcpyDtoH", self.host, start, 8)
        self.record("to a read-only mapping", "cuMemcpyHtoD", start, self.host, 8)
        self.record("past a mapping", "cuMemcpyDtoH", self.host, start.value + size - 4, 8)
        self.record("of a mapping", "cuMemGetAddressRange", raw.CUdeviceptr(), c_size_t(), start)
        self.record("of a mapping", "cuMemFree", start)
        self.record("while mapped", "cuMemAddressFree", start, 2 * size)
        self.record("of half a mapping", "cuMemUnmap", start, size // 2)
        self.record("of a mapping", "cuMemUnmap", start, size)
        self.record("of half a reservation", "cuMemAddressFree", start, size)
        self.record("of a reservation", "cuMemAddressFree", start, 2 * size)

    def record_modules(self) -> None:
        for situation, image in IMAGES.items():
            self.record(f"an image {situation}", "cuModuleLoadData", raw.CUmodule(), image)
        self.record("of a missing file", "cuModuleLoad", raw.CUmodule(), b"no such file")
        for name in (b"_ZN3sim5coeffE", b"sim::coeff", b"store"):
            self.record(name.decode(), "cuModuleGetGlobal", raw.CUdeviceptr(), None, self.module, name)
            self.record(name.decode(), "cuModuleGetFunction", raw.CUfunction(), self.module, name)
        self.record("of NULL", "cuModuleUnload", None)
        self.record("past the last", "cuFuncGetParamInfo", self.function(b"store"), 1, c_size_t(), c_size_t())

    def record_launches(self) -> None:
        store = self.function(b"store")
        self.launch("as it should be", store)
        self.launch("of NULL", None)
        self.launch("of a grid of 0", store, 0)
        self.launch("of a block of 2048", store, 1, 2048)
        self.launch("over .maxntid", self.function(b"narrow"), 1, 128)
        self.launch("off .reqntid", self.function(b"exact"), 1, 16)
        self.launch("with 64 KiB of shared memory", store, 1, 1, 65536)
        self.record("of 1 MiB of shared memory", "cuFuncSetAttribute", store, 8, 1 << 20)
        self.record("of 64 KiB of shared memory", "cuFuncSetAttribute", store, 8, 65536)
        self.launch("with 64 KiB of shared memory, having asked", store, 1, 1, 65536)
        self.record("with no arguments", "cuLaunchKernel", store, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        self.launch("of a kernel that allocates", self.function(b"allocate"))
        self.cu.cuMemcpyDtoH(ctypes.byref(block := raw.CUdeviceptr()), self.memory, 8)
        self.record("from a kernel's malloc", "cuMemcpyDtoH", self.host, block, 8)
        self.record("of a kernel's malloc", "cuPointerGetAttribute", ctypes.byref(c_uint()), 2, block)
        self.record("of the heap, after malloc", "cuCtxSetLimit", raw.CU_LIMIT_MALLOC_HEAP_SIZE, 1 << 24)
        self.record("of no such limit", "cuCtxGetLimit", c_size_t(), 99)

    def record_events(self) -> None:
        self.record("with unknown flags", "cuStreamCreate", raw.CUstream(), 8)
        self.record("with unknown flags", "cuEventCreate", raw.CUevent(), 64)
        self.record("of NULL", "cuStreamDestroy", None)
        self.record("of NULL", "cuEventQuery", None)
        self.cu.cuEventCreate(fresh := raw.CUevent(), 0)
        self.cu.cuEventCreate(untimed := raw.CUevent(), raw.CU_EVENT_DISABLE_TIMING)
        self.cu.cuEventRecord(untimed, None)
        self.cu.cuEventSynchronize(untimed)
        self.record("never recorded", "cuEventQuery", fresh)
        self.record("never recorded", "cuStreamWaitEvent", self.stream, fresh, 0)
        self.record("never recorded", "cuEventElapsedTime_v2000", ctypes.c_float(), fresh, fresh)
        self.record("without timing", "cuEventElapsedTime_v2000", ctypes.c_float(), untimed, untimed)

    def record_common_calls(self, state: str, store: raw.CUfunction) -> None:
        """Record the same everyday calls in a state that the caller has set up, such as "with no context"."""
        self.record(state, "cuMemAlloc", raw.CUdeviceptr(), 8)
        self.record(state, "cuMemcpyHtoD", self.memory, self.host, 8)
        self.record(state, "cuCtxSynchronize")
        self.record(state, "cuCtxGetId", None, c_ulonglong())
        self.record(state, "cuCtxGetDevice", c_int())
        self.record(state, "cuCtxGetCurrent", raw.CUcontext())
        self.record(state, "cuModuleLoadData", raw.CUmodule(), MODULE)
        self.record(state, "cuStreamCreate", raw.CUstream(), 0)
        self.record(f"of the null stream, {state}", "cuStreamSynchronize", None)
        self.launch(f"on the null stream, {state}", store)
        self.launch(f"on its own stream, {state}", store, 1, 1, 0, self.stream)
        self.record(f"on a stream, {state}", "cuMemcpyHtoDAsync", self.memory, self.host, 8, self.stream)
        self.record(f"of a stream, {state}", "cuStreamSynchronize", self.stream)

    def record_contexts(self) -> None:
        cu, store, spare = self.cu, self.function(b"store"), self.alloc()
        cu.cuCtxSetCurrent(None)
        self.record_common_calls("with no context", store)
        self.record("with no context", "cuMemFree", spare)

        cu.cuCtxCreate_v3020(other := raw.CUcontext(), 0, 0)
        self.record_common_calls("with another context", store)
        cu.cuEventCreate(event := raw.CUevent(), 0)
        self.record("on another context's stream", "cuEventRecord", event, self.stream)
        self.record("of the same device", "cuCtxEnablePeerAccess", self.context, 0)
        stale_address = self.alloc()
        cu.cuCtxDestroy(other)
        self.record("of a destroyed context", "cuCtxGetId", other, c_ulonglong())
        cu.cuCtxSetCurrent(self.context)
        self.record("to a destroyed context's memory", "cuMemcpyHtoD", stale_address, self.host, 8)

        warnings.simplefilter("ignore", DeprecationWarning)
        if (child := os.fork()) == 0:
            os._exit(cu.unchecked.cuInit(0))
        self.answers["cuInit: after a fork"] = raw.CUresult(
            os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        ).name

        cu.cuDevicePrimaryCtxReset(0)
        self.record("after a reset", "cuCtxGetId", self.context, c_ulonglong())
        self.record("after a reset", "cuMemAlloc", raw.CUdeviceptr(), 8)
        self.record("after a reset", "cuCtxPushCurrent", self.context)
        cu.cuDevicePrimaryCtxRetain(raw.CUcontext(), 0)
        self.record("after a reset and a retain", "cuCtxGetId", self.context, c_ulonglong())
        self.record("to memory from before a reset", "cuMemcpyHtoD", self.memory, self.host, 8)

    def record_after_a_fault(self) -> None:
        self.cu.cuModuleLoadData(self.module, MODULE)
        self.cu.cuStreamCreate(self.stream, 0)
        self.memory, store = self.alloc(), self.function(b"store")
        self.launch("of a wild write", store, to=8)
        self.record("of a wild write", "cuCtxSynchronize")
        self.record_common_calls("after a fault", store)
        self.record("after a fault", "cuMemFree", self.memory)
        self.record("after a fault", "cuModuleUnload", self.module)
        self.record("after a fault", "cuStreamDestroy", self.stream)
        self.record("after a fault", "cuDeviceGetAttribute", c_int(), 1, 0)
        self.record("after a fault", "cuCtxPushCurrent", self.context)
        self.record("after a fault", "cuCtxPopCurrent", raw.CUcontext())
        self.record("after a fault", "cuCtxCreate_v3020", raw.CUcontext(), 0, 0)
        self.record("after a fault", "cuDevicePrimaryCtxRetain", raw.CUcontext(), 0)
        self.record("after a fault", "cuDevicePrimaryCtxRelease", 0)
        self.record("after a fault", "cuDevicePrimaryCtxReset", 0)
        self.record("after a fault and a reset", "cuDevicePrimaryCtxRetain", raw.CUcontext(), 0)


if __name__ == "__main__":
    recorder = StatusRecorder()
    recorder.record_start_up()
    recorder.record_memory()
    recorder.record_mappings()
    recorder.record_modules()
    recorder.record_launches()
    recorder.record_events()
    recorder.record_contexts()
    recorder.record_after_a_fault()
    print(json.dumps(recorder.answers, indent=1))
