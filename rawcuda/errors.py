"""Everything that rawcuda raises or warns of."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

KernelErrorKind: TypeAlias = Literal[
    "out_of_bounds",
    "freed",
    "misaligned",
    "read_only",
    "barrier",
    "race",
    "stream_race",
    "uninitialized",
    "other",
]


class Error(Exception):
    """The base of every rawcuda error."""

    def __str__(self) -> str:
        # KeyError's own method would put the message in quotes.
        return Exception.__str__(self)


class ArgumentError(Error, TypeError, ValueError):
    """A value of the wrong type, size or range. Nothing was done with it."""


class BoundsError(ArgumentError, IndexError):
    """An index or offset that lies outside its buffer or global."""


class SymbolError(Error, KeyError):
    """A name that matches nothing, or more than one thing."""


class AddressError(Error, KeyError):
    """An address that lies in no live memory."""


class ClosedError(Error, ValueError):
    """Use of something that was closed, or whose context was closed or destroyed."""


class ImageError(Error, ValueError):
    """Input that is not well-formed PTX, cubin or fatbin."""


class CompileError(Error, ValueError):
    """CUDA C++ that NVRTC refused. The message has the compiler's log."""


class DriverError(Error, RuntimeError):
    """A driver that is missing, unusable, or too old for what was asked."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait that ran out of time. The work that it waited for goes on."""


class KeeperError(Error, RuntimeError):
    """A keeper that cannot be reached, has gone, or is at one of its limits."""


class NameTakenError(KeeperError):
    """A `put` that found its name in use, perhaps after losing a race for it."""


class CudaError(Error, RuntimeError):
    """A failure status from the driver: `code` is its number and `name` its C name."""

    def __init__(self, message: str, code: int, name: str) -> None:
        super().__init__(message)
        self.code = code
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.code, self.name)


class OutOfMemoryError(CudaError, MemoryError):
    """The device is out of memory, or the host cannot pin any more. The message gives the amounts."""


class KernelError(CudaError):
    """A mistake in a kernel, or in the order of the device's work, that debug mode found.

    `kind` is "out_of_bounds", "freed", "misaligned", "read_only", "barrier", "race", "stream_race",
    "uninitialized" or "other".
    """

    def __init__(self, message: str, code: int, name: str, kind: KernelErrorKind = "other") -> None:
        super().__init__(message, code, name)
        self.kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.code, self.name, self.kind)


class CleanupWarning(RuntimeWarning):
    """The driver failed to release an object, which is therefore leaked."""


class UncheckedWarning(RuntimeWarning):
    """PTX that debug mode could not rewrite. Its kernels run unchecked."""


class LayoutWarning(UserWarning):
    """A kernel was given another library's array in Fortran order, which is how a transposed tensor looks."""


def reworded(error: CudaError, message: str) -> CudaError:
    """Return a copy of `error` with another message."""
    make, (_, *fields) = error.__reduce__()
    copy: CudaError = make(message, *fields)
    return copy
