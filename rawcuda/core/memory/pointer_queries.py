"""Asks the driver about an address."""

from __future__ import annotations

from ctypes import addressof, c_int, c_size_t, c_uint64, c_void_p

from rawcuda import raw
from rawcuda.errors import AddressError
from rawcuda.raw.calls import explain_address, succeeds


def pointer_attribute(cu: raw.Api, code: int, address: int) -> int | None:
    """Return one `CU_POINTER_ATTRIBUTE_*`, or None if the driver does not know the address.

    This needs no current context.
    """
    # cuPointerGetAttribute fails for an unknown address, which compute-sanitizer would report as an error.
    codes, values = (c_int * 2)(raw.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, code), (c_uint64 * 2)()
    outputs = (c_void_p * 2)(addressof(values), addressof(values) + 8)
    failed = cu.unchecked.cuPointerGetAttributes(2, codes, outputs, address)
    return None if failed or not values[0] else int(values[1])


def memory_kind(cu: raw.Api, address: int) -> str | None:
    """Return "device", "managed" or "pinned", or None if the driver does not know the address."""
    if not (memory_type := pointer_attribute(cu, raw.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)):
        return None
    if pointer_attribute(cu, raw.CU_POINTER_ATTRIBUTE_IS_MANAGED, address):
        return "managed"
    return "pinned" if memory_type == raw.CU_MEMORYTYPE_HOST else "device"


def driver_range(cu: raw.Api, address: int) -> range:
    """Return the driver's allocation that contains an address. Raises AddressError if there is none.

    The caller must have made a context current.
    """
    base, size = raw.CUdeviceptr(), c_size_t()
    unknown = raw.CUDA_ERROR_NOT_FOUND, raw.CUDA_ERROR_INVALID_VALUE
    if not succeeds(cu, "cuMemGetAddressRange", base, size, address, unless=unknown):
        raise AddressError(
            f"the driver knows no device memory at {address:#x}. {explain_address(cu, address)}"
        )
    return range(base.value, base.value + size.value)
