"""Gives an image to the driver's JIT compiler, and explains why it was refused."""

from __future__ import annotations

import ctypes
import re
from typing import NamedTuple

from rawcuda import raw
from rawcuda.core.device import Device, api_of
from rawcuda.core.loading.image import Binary
from rawcuda.errors import ArgumentError, CudaError, reworded
from rawcuda.ptx.source import ELF_MAGIC, Source

_LOG_BYTES = 1 << 18
_MAX_LOG_LINES = 20


class JitOptions(NamedTuple):
    """The options of `ctx.load` and `ctx.link`."""

    optimization_level: int | None = None
    max_registers: int | None = None
    line_info: bool = False
    debug_info: bool = False
    verbose: bool = False

    def by_code(self) -> dict[int, int]:
        """Return the values by their `CU_JIT_*` codes. Raises ArgumentError for one that is out of range."""
        options = {
            raw.CU_JIT_GENERATE_LINE_INFO: int(bool(self.line_info)),
            raw.CU_JIT_GENERATE_DEBUG_INFO: int(bool(self.debug_info)),
            raw.CU_JIT_LOG_VERBOSE: int(bool(self.verbose)),
        }
        for name, code, allowed in [
            ("optimization_level", raw.CU_JIT_OPTIMIZATION_LEVEL, range(5)),
            ("max_registers", raw.CU_JIT_MAX_REGISTERS, range(1, 256)),
        ]:
            if (value := getattr(self, name)) is not None:
                if value not in allowed:
                    raise ArgumentError(f"{name} takes {allowed[0]} to {allowed[-1]}, got {value!r}")
                options[code] = int(value)
        return options


class JitRun:
    """The arguments for one use of the JIT, and the buffers for its logs."""

    def __init__(self, options: JitOptions) -> None:
        self._errors, self._notes = (ctypes.create_string_buffer(_LOG_BYTES) for _ in range(2))
        settings = options.by_code() | {
            raw.CU_JIT_ERROR_LOG_BUFFER: ctypes.addressof(self._errors),
            raw.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: _LOG_BYTES,
            raw.CU_JIT_INFO_LOG_BUFFER: ctypes.addressof(self._notes),
            raw.CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES: _LOG_BYTES,
        }
        count = len(settings)
        self.arguments = (
            count,
            (ctypes.c_int * count)(*settings),
            (ctypes.c_void_p * count)(*settings.values()),
        )

    @property
    def log(self) -> str:
        return self._notes.value.decode(errors="replace")

    def refusal(self, error: CudaError, purpose: str, device: Device, image: Source | Binary) -> CudaError:
        """Return the driver's error with its cause and the JIT's log added. `purpose` completes "cannot"."""
        log = self._errors.value.decode(errors="replace")
        cause = _mismatch(device, image, error.code) or (error.name if log else str(error))
        return reworded(error, f"cannot {purpose}: {cause}{_annotated(log, image)}")


def load_image(device: Device, image: Source | Binary, options: JitOptions) -> tuple[int, str]:
    """Load an image into the current context. Return the module's handle and the JIT's log."""
    cu, handle = api_of(device), raw.CUmodule()
    data = image.data if isinstance(image, Binary) else image.for_driver()
    # A cubin needs no JIT, so the large buffers for the logs are made only to explain a failure.
    if (
        data.startswith(ELF_MAGIC)
        and options == JitOptions()
        and not cu.unchecked.cuModuleLoadData(handle, data)
    ):
        return handle.value or 0, ""
    run = JitRun(options)
    try:
        cu.cuModuleLoadDataEx(handle, data, *run.arguments)
    except CudaError as error:
        raise run.refusal(error, f"load {image.name}", device, image) from None
    return handle.value or 0, run.log


def _mismatch(device: Device, image: Source | Binary, status: int) -> str | None:
    """Return the cause of a failure if the image was built for another driver or device."""
    major, minor = device.compute_capability
    ours = f"{device.name} is sm_{major}{minor}"
    if status == raw.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        version = re.search(r"\.version\s+(\S+)", image.code) if isinstance(image, Source) else None
        return (
            f"its PTX{f' {version[1]}' if version else ''} is newer than this driver, which is for CUDA "
            "{0}.{1}. Update the driver, or compile with a toolkit no newer than {0}.{1}"
        ).format(*api_of(device).version)
    if status == raw.CUDA_ERROR_NO_BINARY_FOR_GPU and isinstance(image, Binary):
        return f"it has no code for this device: {ours}. Compile to PTX, or with -arch=sm_{major}{minor}"
    if isinstance(image, Source) and (target := re.search(r"\.target\s+(sm_(\d{1,4})([af]?))", image.code)):
        wanted, have = int(target[2]), major * 10 + minor
        # The suffix `a` ties the code to one architecture, and `f` to one family.
        if wanted > have or {"a": wanted != have, "f": wanted // 10 != major}.get(target[3]):
            return f"it targets {target[1]}, and {ours}. Compile with -arch=compute_{have} or lower"
    return None


def _annotated(log: str, image: Source | Binary) -> str:
    """Return the JIT's log, with each complaint followed by the line of PTX that it is about."""
    lines = []
    for complaint in log.splitlines()[:_MAX_LOG_LINES]:
        lines.append(f"\n  {complaint}")
        if isinstance(image, Source) and (place := re.search(r", line (\d+);", complaint)):
            lines.append(f"\n    {place[1]} | {image.line_text(int(place[1]))}")
    return "".join(lines)
