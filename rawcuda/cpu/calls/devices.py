"""The functions that initialise the driver, describe its devices, and read its log."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache

from rawcuda import raw
from rawcuda.cpu.calls.table import Out, call, put
from rawcuda.cpu.status import require
from rawcuda.cpu.system import COMPUTE_CAPABILITY, CUDA_VERSION, System
from rawcuda.raw.failures import status_name

MAX_BLOCK, MAX_GRID, MAX_THREADS = (1024, 1024, 64), (2**31 - 1, 65535, 65535), 1024
SHARED_BYTES, SHARED_BYTES_ON_REQUEST = 48 << 10, 227 << 10
# One multiprocessor can hold this much at a time.
RESIDENT_BLOCKS, RESIDENT_THREADS, RESIDENT_SHARED_BYTES = 32, 2048, 228 << 10
MAX_PITCH, PITCH_MULTIPLE = 2**31 - 1, 512
MAX_TEXTURE_PITCH, TEXTURE_PITCH_MULTIPLE = 2_097_120, 32
# These are the largest width, height and depth of each kind of texture and surface.
MAX_TEXELS = {
    "TEXTURE1D": (1 << 17,),
    "TEXTURE2D": (1 << 17, 1 << 16),
    "TEXTURE3D": (1 << 14,) * 3,
    "TEXTURE1D_LINEAR": (1 << 28,),
    "TEXTURE2D_LINEAR": (1 << 17, 65_000),
    "SURFACE1D": (1 << 15,),
    "SURFACE2D": (1 << 17, 1 << 16),
    "SURFACE3D": (1 << 14,) * 3,
}

# The limits are an H100's. Every other attribute is 0, which for a feature means that it is absent.
_ATTRIBUTES = {
    raw.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: MAX_THREADS,
    **dict(enumerate(MAX_BLOCK, raw.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)),
    **dict(enumerate(MAX_GRID, raw.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)),
    raw.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: SHARED_BYTES,
    raw.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: SHARED_BYTES_ON_REQUEST,
    raw.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: RESIDENT_SHARED_BYTES,
    raw.CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: 64 << 10,
    raw.CU_DEVICE_ATTRIBUTE_WARP_SIZE: 32,
    raw.CU_DEVICE_ATTRIBUTE_MAX_PITCH: MAX_PITCH,
    raw.CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: PITCH_MULTIPLE,
    raw.CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT: TEXTURE_PITCH_MULTIPLE,
    raw.CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_PITCH: MAX_TEXTURE_PITCH,
    **{
        getattr(raw, f"CU_DEVICE_ATTRIBUTE_MAXIMUM_{kind}_{side}"): limit
        for kind, limits in MAX_TEXELS.items()
        for side, limit in zip(("WIDTH", "HEIGHT", "DEPTH"), limits, strict=False)
    },
    raw.CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: 65536,
    raw.CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: 65536,
    raw.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: RESIDENT_THREADS,
    raw.CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: RESIDENT_BLOCKS,
    raw.CU_DEVICE_ATTRIBUTE_CLOCK_RATE: 1_000_000,
    raw.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: COMPUTE_CAPABILITY[0],
    raw.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: COMPUTE_CAPABILITY[1],
    raw.CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: 1,
    raw.CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: 1,
    raw.CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED: 1,
    raw.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: 1,
    raw.CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY: 1,
    raw.CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: 1,
    raw.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: 1,
    raw.CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH: 1,
    raw.CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH: 1,
    raw.CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED: 1,
    raw.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: sys.platform == "linux",
    raw.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: sys.platform == "linux",
}


@call("always")
def cuInit(system: System, flags: int) -> None:
    require(not flags, "the flags must be 0")
    system.initialized_pid = os.getpid()


@call("always")
def cuDriverGetVersion(_system: System, version: Out) -> None:
    put(version, CUDA_VERSION)


@call("always")
def cuGetErrorName(_system: System, status: int, name: Out) -> None:
    require(status in list(raw.CUresult))
    put(name, _name_bytes(status))


@call("always")
def cuGetErrorString(system: System, status: int, text: Out) -> None:
    cuGetErrorName(system, status, text)


@call("always")
def cuLogsDumpToMemory(system: System, iterator: Out, buffer: int, size: Out, _flags: int) -> None:
    require(not iterator, "the CPU driver dumps only its whole log", raw.CUDA_ERROR_NOT_SUPPORTED)
    require(buffer and size and size[0] > 1)
    size[0] = write_text(buffer, size[0], "".join(system.log).encode()[1 - size[0] :])


@call("after a fault")
def cuDeviceGetCount(system: System, count: Out) -> None:
    put(count, system.device_count)


@call("after a fault")
def cuDeviceGet(system: System, device: Out, ordinal: int) -> None:
    put(device, system.device(ordinal))


@call("after a fault")
def cuDeviceGetName(system: System, name: int, length: int, device: int) -> None:
    require(name and length > 0)
    write_text(name, length, f"CPU device {system.device(device)}".encode())


@call("after a fault")
def cuDeviceGetUuid(system: System, uuid: Out, device: int) -> None:
    put(uuid, raw.CUuuid.from_buffer_copy(b"rawcuda on a CPU"[:15] + bytes([system.device(device)])))


@call("after a fault")
def cuDeviceTotalMem(system: System, nbytes: Out, device: int) -> None:
    system.device(device)
    put(nbytes, system.memory_bytes)


@call("after a fault")
def cuDeviceGetAttribute(system: System, value: Out, attribute: int, device: int) -> None:
    system.device(device)
    require(0 < attribute < raw.CU_DEVICE_ATTRIBUTE_MAX, f"there is no device attribute {attribute}")
    is_count = attribute == raw.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    put(value, system.multiprocessors if is_count else _ATTRIBUTES.get(attribute, 0))


@call("after a fault")
def cuDeviceCanAccessPeer(system: System, answer: Out, device: int, peer: int) -> None:
    put(answer, system.device(device) != system.device(peer))


def write_text(address: int, capacity: int, text: bytes) -> int:
    """Write as much text as fits in `capacity` bytes with a terminating zero, and return its length."""
    text = text[: capacity - 1]
    ctypes.memmove(address, text + b"\0", len(text) + 1)
    return len(text)


@cache  # The C caller gets only a pointer, so the cache must keep the bytes alive.
def _name_bytes(status: int) -> bytes:
    return status_name(status).encode()
