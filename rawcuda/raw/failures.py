"""Turns a failed driver call into a `CudaError` that shows the call, its cause and what to do."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rawcuda.errors import CudaError, OutOfMemoryError
from rawcuda.raw.declare import Declaration
from rawcuda.raw.generated import constants

if TYPE_CHECKING:
    from rawcuda.raw.api import Api

# These are the sticky errors. After any of them, the driver refuses all further work in the process.
STICKY = frozenset(
    {
        constants.CUDA_ERROR_CONTAINED,
        constants.CUDA_ERROR_ILLEGAL_ADDRESS,
        constants.CUDA_ERROR_LAUNCH_TIMEOUT,
        constants.CUDA_ERROR_ASSERT,
        constants.CUDA_ERROR_HARDWARE_STACK_ERROR,
        constants.CUDA_ERROR_ILLEGAL_INSTRUCTION,
        constants.CUDA_ERROR_MISALIGNED_ADDRESS,
        constants.CUDA_ERROR_INVALID_ADDRESS_SPACE,
        constants.CUDA_ERROR_INVALID_PC,
        constants.CUDA_ERROR_LAUNCH_FAILED,
        constants.CUDA_ERROR_TENSOR_MEMORY_LEAK,
        constants.CUDA_ERROR_MPS_CLIENT_TERMINATED,
        constants.CUDA_ERROR_EXTERNAL_DEVICE,
    }
)

WITHOUT_A_GPU = "With no GPU, use the CPU driver: driver='cpu', or RAWCUDA_DRIVER=cpu"
_FORK_ADVICE = (
    "CUDA was started in the parent process, and does not survive a fork; "
    "start this process with multiprocessing's 'spawn' method"
)
_COMPUTE_MODE_ADVICE = (
    "The device's compute mode may forbid a context, or another process may have it; see nvidia-smi"
)
_ADVICE = {
    constants.CUDA_ERROR_DEVICE_UNAVAILABLE: _COMPUTE_MODE_ADVICE,
    constants.CUDA_ERROR_NOT_INITIALIZED: "Call cuInit(0) first",
    constants.CUDA_ERROR_INVALID_CONTEXT: "Raw calls need a current context; see `Context.activate`",
    constants.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: (
        "libcuda and the kernel module differ in version; after a driver update, reboot"
    ),
}
# A bad address among the arguments can cause these errors.
_ADDRESS_ERRORS = (
    constants.CUDA_ERROR_INVALID_VALUE,
    constants.CUDA_ERROR_NOT_FOUND,
    constants.CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
)
_CONTEXT_CREATORS = ("cuCtxCreate", "cuDevicePrimaryCtxRetain")
_LOG_LINE = r"(?m)^\[[^]]*\]\[(?P<thread>\d+)\]\[\w+\]\[\w\] (?P<text>.*)$"


class Explainer:
    """Describes addresses for error messages.

    This one says nothing, because the code that knows is in a higher layer. `rawcuda.drivers` replaces it.
    """

    def of_address(self, api: Api, address: object) -> str:
        """Return a sentence that says what is at an address."""
        return ""

    def of_call(self, api: Api, declaration: Declaration, arguments: Sequence[object]) -> str:
        """Return a sentence about each address among a failed call's arguments that looks wrong."""
        return ""


class Failures:
    """Builds the exceptions for one driver.

    After a kernel faults, every call fails with the same status. So the first such failure is kept in
    `first_fault`, and later errors quote it.
    """

    explainer = Explainer()

    def __init__(self, api: Api) -> None:
        self.first_fault: str | None = None
        self._api = api
        self._process = os.getpid()

    def describe(self, declaration: Declaration, arguments: Sequence[object], status: int) -> CudaError:
        """Return the exception for a call that has just returned `status` on this thread."""
        name = status_name(status)
        summary = f"{show_call(declaration, arguments)} failed with {name}"

        forked = os.getpid() != self._process or declaration.name == "cuInit"
        if status == constants.CUDA_ERROR_NOT_INITIALIZED and forked:
            # Reading the driver's log could deadlock, if another thread held its lock at the fork.
            return CudaError(f"{summary}. {_FORK_ADVICE}", status, name)
        reason = logged_reason(self._api._read_log(), declaration.symbol, status)
        if reason not in (self.first_fault or ""):
            summary += f": {reason}"
        advice = self._fault_advice(summary) if status in STICKY else _ADVICE.get(status)
        if status in _ADDRESS_ERRORS:
            advice = self.explainer.of_call(self._api, declaration, arguments)
        if status == constants.CUDA_ERROR_UNKNOWN and declaration.symbol in _CONTEXT_CREATORS:
            advice = _COMPUTE_MODE_ADVICE
        if status == constants.CUDA_ERROR_NO_DEVICE:
            advice = _no_device_advice(self._api.driver.location)
        kind = OutOfMemoryError if status == constants.CUDA_ERROR_OUT_OF_MEMORY else CudaError
        return kind(f"{summary}. {advice}" if advice else summary, status, name)

    def _fault_advice(self, summary: str) -> str:
        if self.first_fault is None:
            self.first_fault = summary
            return "A kernel launched earlier has faulted. Only a new process can use CUDA again"
        return (
            f"This repeats an earlier fault, first seen when {self.first_fault}. "
            "Only a new process can use CUDA again"
        )


def _no_device_advice(library: str) -> str:
    """Name the library, because a stray copy of libcuda sees no device even where nvidia-smi does."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    setting = "is not set" if visible is None else f"is {visible!r}"
    return (
        f"The driver library {library} sees no GPU, and CUDA_VISIBLE_DEVICES {setting}. "
        f"Compare that with what nvidia-smi lists. {WITHOUT_A_GPU}"
    )


def status_name(status: int) -> str:
    """Return the C name of an error status, such as "CUDA_ERROR_INVALID_VALUE"."""
    # This avoids importing the enums, which would fail if the error is that no more files can be opened.
    names = (name for name, value in vars(constants).items() if value == status)
    return next((name for name in names if name.startswith("CUDA_ERROR_")), f"CUDA_ERROR_{status}")


def logged_reason(log: str, symbol: str, status: int, thread: int | None = None) -> str:
    """Return the reasons that the driver logged for this call's failure, or "" if it logged none.

    For each failure, the driver logs its reasons and then a line that begins with "Returning". Only the
    last failure of `thread` counts, and only if it has this function and status. The default is this thread.
    """
    caller = str(thread or threading.get_ident())
    lines = [match["text"] for match in re.finditer(_LOG_LINE, log) if match["thread"] == caller]
    if not lines or not re.fullmatch(rf"Returning {status} \(\w+\) from {symbol}(_v\d)?", lines.pop()):
        return ""
    reasons: list[str] = []
    while lines and not lines[-1].startswith("Returning "):
        reasons.insert(0, lines.pop().rstrip("."))
    return "; ".join(reasons)


def show_call(declaration: Declaration, arguments: Sequence[object]) -> str:
    """Format a call with its parameters' names, as in `cuInit(Flags=1)`."""
    shown = map("{}={}".format, declaration.parameters, map(_show_argument, declaration.argtypes, arguments))
    return f"{declaration.name}({', '.join(shown)})"


def _show_argument(argtype: Any, value: object) -> str:
    if isinstance(value, ctypes._Pointer) and value and issubclass(value._type_, ctypes._SimpleCData):
        return f"&{_show_argument(value._type_, value.contents)}"
    if isinstance(value, ctypes._SimpleCData) and not issubclass(argtype, ctypes._Pointer):
        value = value.value
    if value is None:
        return "NULL"
    if isinstance(value, int):
        # CUdeviceptr and size_t are the same ctypes class, so only its size shows that a value is an address.
        is_address = issubclass(argtype, ctypes.c_void_p) or (argtype is ctypes.c_ulonglong and value >> 40)
        return f"{value:#x}" if is_address else str(value)
    if isinstance(value, bytes) and argtype is ctypes.c_char_p:
        return repr(value[:80])
    return str(value) if isinstance(value, float) else "..."
