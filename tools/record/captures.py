"""Makes each of many driver calls during a stream capture, and notes whether the call spoils the capture.

`python -m tools.record.captures` prints the answers as JSON. An answer is the call's status, followed by
" spoils" if `cuStreamEndCapture` then reports that the capture was invalidated.
"""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from rawcuda import raw

MODULE = b""".version 8.0
.target sm_50
.address_size 64
.visible .global .u32 counter;
.visible .entry nothing() { ret; }
.visible .entry unused() { ret; }
"""
GLOBAL, THREAD_LOCAL = raw.CU_STREAM_CAPTURE_MODE_GLOBAL, raw.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
RELAXED = raw.CU_STREAM_CAPTURE_MODE_RELAXED
GRANULE = 2 << 20

# A trial runs before the capture begins. It makes what its call needs, and returns the call.
Trial: TypeAlias = Callable[[], Callable[[], int]]


class Situation(NamedTuple):
    """How the capture was begun, and who makes the call."""

    capture_mode: int
    caller_mode: int = GLOBAL
    on_another_thread: bool = False
    in_another_context: bool = False
    stream_is_blocking: bool = False


SITUATIONS = {
    "global": Situation(GLOBAL),
    "thread-local": Situation(THREAD_LOCAL),
    "relaxed": Situation(RELAXED),
    "global, from a relaxed caller": Situation(GLOBAL, RELAXED),
    "global, from another thread": Situation(GLOBAL, on_another_thread=True),
    "global, from a thread-local thread": Situation(GLOBAL, THREAD_LOCAL, on_another_thread=True),
    "thread-local, from another thread": Situation(THREAD_LOCAL, on_another_thread=True),
    "global, from another context": Situation(GLOBAL, in_another_context=True),
    "global, from another context, relaxed": Situation(GLOBAL, RELAXED, in_another_context=True),
    "of a blocking stream, from a relaxed caller": Situation(GLOBAL, RELAXED, stream_is_blocking=True),
}


class Trials:
    """The trials of one context, and the streams, memory and other objects that they use."""

    def __init__(self, cu: raw.Api) -> None:
        self.cu, self.unchecked = cu, cu.unchecked
        self.host = ctypes.create_string_buffer(64)
        self.captured = raw.CUstream()
        self.side, self.blocking = self.stream(), self.stream(raw.CU_STREAM_DEFAULT)
        self.memory, self.pinned, self.module = self.alloc(), self.alloc_pinned(), self.load()
        self.kernel = self.function()
        self.device = raw.CUmemLocation(raw.CU_MEM_LOCATION_TYPE_DEVICE, 0)
        self.pool = self.create_pool()

    def stream(self, flags: int = raw.CU_STREAM_NON_BLOCKING) -> raw.CUstream:
        self.cu.cuStreamCreate(stream := raw.CUstream(), flags)
        return stream

    def event(self) -> raw.CUevent:
        self.cu.cuEventCreate(event := raw.CUevent(), 0)
        self.cu.cuEventRecord(event, self.side)
        self.cu.cuEventSynchronize(event)
        return event

    def alloc(self) -> int:
        self.cu.cuMemAlloc(address := raw.CUdeviceptr(), 1024)
        return address.value

    def alloc_pinned(self) -> c_void_p:
        self.cu.cuMemHostAlloc(address := c_void_p(), 1024, 0)
        return address

    def alloc_from_pool(self) -> int:
        self.cu.cuMemAllocFromPoolAsync(address := raw.CUdeviceptr(), 1024, self.pool, self.side)
        return address.value

    def create_pool(self) -> raw.CUmemoryPool:
        self.cu.cuMemPoolCreate(pool := raw.CUmemoryPool(), self.pool_properties())
        return pool

    def pool_properties(self) -> raw.CUmemPoolProps:
        return raw.CUmemPoolProps(raw.CU_MEM_ALLOCATION_TYPE_PINNED, location=self.device)

    def load(self) -> raw.CUmodule:
        self.cu.cuModuleLoadData(module := raw.CUmodule(), MODULE)
        return module

    def function(self) -> raw.CUfunction:
        self.cu.cuModuleGetFunction(function := raw.CUfunction(), self.module, b"nothing")
        return function

    def graph(self) -> raw.CUgraph:
        self.cu.cuStreamBeginCapture(self.side, RELAXED)
        self.launch(self.side)
        self.cu.cuStreamEndCapture(self.side, graph := raw.CUgraph())
        return graph

    def executable(self) -> raw.CUgraphExec:
        self.cu.cuGraphInstantiate(executable := raw.CUgraphExec(), self.graph(), 0)
        return executable

    def launch(self, stream: raw.CUstream, block: int = 1) -> int:
        return self.unchecked.cuLaunchKernel(self.kernel, 1, 1, 1, block, 1, 1, 0, stream, None, None)

    def map_and_unmap(self) -> int:
        call, handle, start = self.unchecked, c_ulonglong(), raw.CUdeviceptr()
        properties = raw.CUmemAllocationProp(raw.CU_MEM_ALLOCATION_TYPE_PINNED, 0, self.device)
        return (
            call.cuMemCreate(handle, GRANULE, properties, 0)
            or call.cuMemAddressReserve(start, GRANULE, 0, 0, 0)
            or call.cuMemMap(start, GRANULE, 0, handle, 0)
            or call.cuMemSetAccess(start, GRANULE, raw.CUmemAccessDesc(self.device, 3), 1)
            or call.cuMemUnmap(start, GRANULE)
            or call.cuMemRelease(handle)
            or call.cuMemAddressFree(start, GRANULE)
        )

    def register_and_unregister(self) -> int:
        array = ctypes.create_string_buffer(1 << 20)
        status = self.unchecked.cuMemHostRegister(array, len(array), 0)
        return status or self.unchecked.cuMemHostUnregister(array)

    def create_and_destroy_context(self) -> int:
        status = self.unchecked.cuCtxCreate_v3020(context := raw.CUcontext(), 0, 0)
        return status or self.unchecked.cuCtxDestroy(context)

    def use_captured_event(self, use: Callable[[raw.CUevent], int], event: raw.CUevent) -> int:
        return self.unchecked.cuEventRecord(event, self.captured) or use(event)

    def of_other_work(self) -> dict[str, Trial]:
        """Return the trials of calls that do not name the stream that is being captured."""
        call, memory, host, side = self.unchecked, self.memory, self.host, self.side
        legacy, address = raw.CU_STREAM_LEGACY, raw.CUdeviceptr()
        # These map a trial to its arguments. The `fresh` ones are made anew for each situation.
        ready: dict[str, tuple[Any, ...]] = {
            "cuMemAlloc": (address, 1024),
            "cuMemAllocPitch": (address, c_size_t(), 80, 2, 4),
            "cuMemAllocManaged": (address, 1024, raw.CU_MEM_ATTACH_GLOBAL),
            "cuMemHostAlloc": (c_void_p(), 1024, 0),
            "cuMemGetInfo": (c_size_t(), c_size_t()),
            "cuMemGetAddressRange": (address, c_size_t(), memory),
            "cuPointerGetAttribute": (byref(c_uint()), raw.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, memory),
            "cuPointerGetAttribute: refused": (byref(c_uint()), raw.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 8),
            "cuMemcpyHtoD": (memory, host, 8),
            "cuMemcpyDtoH": (host, memory, 8),
            "cuMemcpyDtoD": (memory, memory + 8, 8),
            "cuMemsetD8": (memory, 0, 8),
            "cuMemcpyHtoDAsync: pageable": (memory, host, 8, side),
            "cuMemcpyDtoHAsync: pageable": (host, memory, 8, side),
            "cuMemcpyDtoHAsync: pinned": (self.pinned, memory, 8, side),
            "cuMemcpyDtoHAsync: pageable, on a blocking stream": (host, memory, 8, self.blocking),
            "cuMemsetD8Async: on the default stream": (memory, 0, 8, legacy),
            "cuMemsetD8Async: on a blocking stream": (memory, 0, 8, self.blocking),
            "cuCtxSynchronize": (),
            "cuCtxSetLimit": (raw.CU_LIMIT_STACK_SIZE, 1024),
            "cuCtxGetLimit": (c_size_t(), raw.CU_LIMIT_STACK_SIZE),
            "cuStreamCreate": (raw.CUstream(), 0),
            "cuStreamQuery": (side,),
            "cuStreamQuery: of a blocking stream": (self.blocking,),
            "cuStreamQuery: of the default stream": (legacy,),
            "cuStreamSynchronize": (side,),
            "cuStreamSynchronize: of the default stream": (legacy,),
            "cuStreamIsCapturing: of the default stream": (legacy, c_int()),
            "cuEventCreate": (raw.CUevent(), 0),
            "cuModuleLoadData": (raw.CUmodule(), MODULE),
            "cuModuleGetGlobal": (address, None, self.module, b"counter"),
            "cuFuncSetAttribute": (self.kernel, raw.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 65536),
            "cuOccupancyMaxActiveBlocksPerMultiprocessor": (c_int(), self.kernel, 32, 0),
            "cuMemPoolCreate": (raw.CUmemoryPool(), self.pool_properties()),
            "cuMemPoolTrimTo": (self.pool, 0),
            "cuMemAllocFromPoolAsync": (address, 1024, self.pool, side),
        }
        fresh: dict[str, Callable[[], tuple[Any, ...]]] = {
            "cuMemFree": lambda: (self.alloc(),),
            "cuMemFreeHost": lambda: (self.alloc_pinned(),),
            "cuMemFreeAsync": lambda: (self.alloc_from_pool(), side),
            "cuMemPoolDestroy": lambda: (self.create_pool(),),
            "cuStreamDestroy": lambda: (self.stream(),),
            "cuStreamWaitEvent": lambda: (side, self.event(), 0),
            "cuStreamWaitEvent: of the default stream": lambda: (legacy, self.event(), 0),
            "cuEventRecord": lambda: (self.event(), side),
            "cuEventRecord: on the default stream": lambda: (self.event(), legacy),
            "cuEventQuery": lambda: (self.event(),),
            "cuEventSynchronize": lambda: (self.event(),),
            "cuEventElapsedTime_v2000": lambda: (ctypes.c_float(), self.event(), self.event()),
            "cuEventDestroy": lambda: (self.event(),),
            "cuModuleUnload": lambda: (self.load(),),
            "cuModuleGetFunction": lambda: (raw.CUfunction(), self.load(), b"unused"),
            "cuGraphInstantiate": lambda: (raw.CUgraphExec(), self.graph(), 0),
            "cuGraphLaunch": lambda: (self.executable(), side),
            "cuGraphDestroy": lambda: (self.graph(),),
            "cuGraphExecDestroy": lambda: (self.executable(),),
        }

        def prepare(name: str) -> Callable[[], int]:
            return partial(
                getattr(call, name.partition(":")[0]), *(ready[name] if name in ready else fresh[name]())
            )

        return {name: partial(prepare, name) for name in (*ready, *fresh)} | {
            "cuLaunchKernel": lambda: partial(self.launch, side),
            "cuLaunchKernel: refused": lambda: partial(self.launch, side, 2048),
            "cuMemHostRegister and cuMemHostUnregister": lambda: self.register_and_unregister,
            "cuMemMap and cuMemUnmap": lambda: self.map_and_unmap,
            "cuCtxCreate and cuCtxDestroy": lambda: self.create_and_destroy_context,
        }

    def of_the_capture(self) -> dict[str, Trial]:
        """Return the trials of calls that name the capturing stream, or an event that was recorded on it."""
        call, memory, host = self.unchecked, self.memory, self.host

        def as_trial(function: Callable[[], int]) -> Trial:
            return lambda: function

        def waiting_for(event: raw.CUevent) -> Callable[[], int]:
            return lambda: call.cuStreamWaitEvent(self.captured, event, 0)

        def with_event(use: Callable[[raw.CUevent], int]) -> Trial:
            return lambda: partial(self.use_captured_event, use, self.event())

        calls: dict[str, Callable[[], int]] = {
            "cuLaunchKernel: captured": lambda: self.launch(self.captured),
            "cuLaunchKernel: captured and refused": lambda: self.launch(self.captured, 2048),
            "cuMemcpyHtoDAsync: captured": lambda: call.cuMemcpyHtoDAsync(memory, host, 8, self.captured),
            "cuMemcpyDtoHAsync: captured": lambda: call.cuMemcpyDtoHAsync(host, memory, 8, self.captured),
            "cuMemcpyDtoDAsync: captured and refused": lambda: call.cuMemcpyDtoDAsync(
                memory, memory + 1000, 100, self.captured
            ),
            "cuMemsetD32Async: captured and refused": lambda: call.cuMemsetD32Async(
                memory + 2, 0, 1, self.captured
            ),
            "cuStreamQuery: captured": lambda: call.cuStreamQuery(self.captured),
            "cuStreamSynchronize: captured": lambda: call.cuStreamSynchronize(self.captured),
            "cuStreamGetCtx: captured": lambda: call.cuStreamGetCtx(self.captured, raw.CUcontext()),
            "cuStreamBeginCapture: captured": lambda: call.cuStreamBeginCapture(self.captured, RELAXED),
        }
        return {name: as_trial(function) for name, function in calls.items()} | {
            "cuStreamWaitEvent: captured, for other work": lambda: waiting_for(self.event()),
            "cuGraphLaunch: captured": lambda: partial(
                lambda graph: call.cuGraphLaunch(graph, self.captured), self.executable()
            ),
            "cuEventQuery: captured": with_event(call.cuEventQuery),
            "cuEventSynchronize: captured": with_event(call.cuEventSynchronize),
            "cuStreamWaitEvent: of the default stream, for a captured event": with_event(
                lambda event: call.cuStreamWaitEvent(raw.CU_STREAM_LEGACY, event, 0)
            ),
        }


def answer(
    cu: raw.Api, situation: Situation, in_primary: Trials, context: raw.CUcontext, prepare: Trial
) -> str:
    """Capture `in_primary.captured` in the primary context, and make one call with `context` current."""

    def in_context(function: Callable[[], Any]) -> Any:
        cu.cuCtxPushCurrent(context)
        cu.cuThreadExchangeStreamCaptureMode(mode := c_int(situation.caller_mode))
        try:
            return function()
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent(raw.CUcontext())

    call = in_context(prepare)
    in_primary.captured = in_primary.stream(0 if situation.stream_is_blocking else raw.CU_STREAM_NON_BLOCKING)
    cu.cuStreamBeginCapture(in_primary.captured, situation.capture_mode)
    if situation.on_another_thread:
        with ThreadPoolExecutor(1) as thread:
            status = thread.submit(in_context, call).result()
    else:
        status = in_context(call)
    ending = cu.unchecked.cuStreamEndCapture(in_primary.captured, raw.CUgraph())
    cu.cuStreamDestroy(in_primary.captured)
    in_context(cu.cuCtxSynchronize)
    return raw.CUresult(status).name.removeprefix("CUDA_").removeprefix("ERROR_") + " spoils" * bool(ending)


def all_answers(cu: raw.Api) -> dict[str, dict[str, str]]:
    """Return each call's answer in each situation."""
    cu.cuInit(0)
    cu.cuCtxCreate_v3020(other := raw.CUcontext(), 0, 0)
    in_other = Trials(cu)
    cu.cuDevicePrimaryCtxRetain(primary := raw.CUcontext(), 0)
    cu.cuCtxSetCurrent(primary)
    in_primary = Trials(cu)
    answers: dict[str, dict[str, str]] = {}
    for name, situation in SITUATIONS.items():
        if situation.in_another_context:
            context, trials = other, in_other.of_other_work()
        else:
            context, trials = primary, in_primary.of_other_work() | in_primary.of_the_capture()
        for call, prepare in trials.items():
            answers.setdefault(call, {})[name] = answer(cu, situation, in_primary, context, prepare)
    return answers


if __name__ == "__main__":
    print(json.dumps(all_answers(raw.load()), indent=1))
