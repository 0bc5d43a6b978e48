"""A driver's functions as Python callables: checked and unchecked."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

from rawcuda.errors import ArgumentError, DriverError
from rawcuda.raw.capabilities import CAPABILITIES_SYMBOL, DriverCapabilities
from rawcuda.raw.declare import Declaration
from rawcuda.raw.failures import Failures
from rawcuda.raw.generated.functions import Functions
from rawcuda.text import counted

__all__ = ["Api", "Driver"]


class Driver(Protocol):
    """A source of driver functions. Every call that rawcuda makes goes through one."""

    location: str

    def resolve(self, symbol: str, version: int, argtypes: Sequence[Any] | None) -> Callable[..., int] | None:
        """Return the function as it was in that CUDA version, or None if this driver lacks it.

        If `argtypes` is None, the function's arguments need no conversion. rawcuda also asks for
        `CAPABILITIES_SYMBOL`, which is not one of NVIDIA's; see `DriverCapabilities`.
        """


class Unchecked(Functions[int]):
    """Functions that return the driver's status."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def _bind(self, declaration: Declaration) -> Callable[..., int]:
        return self._api._resolve(declaration, declaration.argtypes)


class Api(Functions[None]):
    """Functions that check their arguments, and raise `CudaError` for a failure status."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.unchecked = Unchecked(self)
        self._failures = Failures(self)

    @cached_property
    def version(self) -> tuple[int, int]:
        """The newest CUDA version that the driver supports, such as (12, 4)."""
        number = ctypes.c_int()
        self.cuDriverGetVersion(number)
        return _major_minor(number.value)

    @cached_property
    def capabilities(self) -> DriverCapabilities:
        """What the driver declares that it can do beyond NVIDIA's C API."""
        answers = [DriverCapabilities()]
        report = self.driver.resolve(CAPABILITIES_SYMBOL, 0, None)
        if report and report(answers):
            raise DriverError(f"{self.driver.location} failed to report its capabilities")
        return answers[-1]

    def supports(self, name: str) -> bool:
        """Return whether the driver has the function of this name."""
        declaration = self._declaration(name)
        return self.driver.resolve(declaration.symbol, declaration.version, None) is not None

    def __repr__(self) -> str:
        return f"<driver API of {self.driver.location}>"

    def _change_driver(self, driver: Driver) -> None:
        """Switch to another driver. Each function is resolved again at its next use."""
        self.driver = driver
        vars(self).pop("capabilities", None)
        for table in (self, self.unchecked):
            for name in vars(table).keys() & vars(Functions).keys():
                delattr(table, name)

    @staticmethod
    def _declaration(name: str) -> Declaration:
        declaration = vars(Functions).get(name)
        if not isinstance(declaration, Declaration):
            raise ArgumentError(f"the driver API has no function {name!r}")
        return declaration

    def _resolve(self, declaration: Declaration, argtypes: Sequence[Any] | None) -> Callable[..., int]:
        function = self.driver.resolve(declaration.symbol, declaration.version, argtypes)
        if function is None:
            needed, found = ("{}.{}".format(*v) for v in (_major_minor(declaration.version), self.version))
            raise DriverError(
                f"{declaration.name} needs a driver for CUDA {needed} or later that provides it; "
                f"{self.driver.location} is for CUDA {found}"
            )
        return function

    def _bind(self, declaration: Declaration) -> Callable[..., None]:
        function = getattr(self.unchecked, declaration.name)
        limits = [_integer_limits(argtype) for argtype in declaration.argtypes]
        describe_failure = self._failures.describe

        def checked(*arguments: Any) -> None:
            _check_arguments(declaration, limits, arguments)
            try:
                status = function(*arguments)
            except ctypes.ArgumentError as error:
                if any(map(_is_cuda_python_handle, arguments)):
                    return checked(
                        *(int(value) if _is_cuda_python_handle(value) else value for value in arguments)
                    )
                raise ArgumentError(f"{_prototype(declaration)}: {error}") from None
            if status:
                raise describe_failure(declaration, arguments, status)
            return None

        checked.__name__ = checked.__qualname__ = declaration.name
        checked.__doc__ = _prototype(declaration)
        return checked

    def _read_log(self) -> str:
        if not self.supports("cuLogsDumpToMemory"):
            return ""
        text = ctypes.create_string_buffer(25600)  # The driver keeps no more than this.
        self.unchecked.cuLogsDumpToMemory(None, text, ctypes.c_size_t(len(text)), 0)
        return text.value.decode(errors="replace")


def _is_cuda_python_handle(value: object) -> bool:
    """Return whether a value is one of the handles or device pointers of cuda.bindings."""
    return hasattr(value, "getPtr") and hasattr(value, "__int__")


def _major_minor(version: int) -> tuple[int, int]:
    return version // 1000, version % 1000 // 10


def _prototype(declaration: Declaration) -> str:
    return f"{declaration.name}({', '.join(declaration.parameters)})"


def _integer_limits(argtype: Any) -> range | None:
    code = getattr(argtype, "_type_", None)
    if not isinstance(code, str) or code in "fd":
        return None
    span = 1 << 8 * ctypes.sizeof(argtype)
    return range(-span // 2, span // 2) if code in "bhilq" else range(span)


def _check_arguments(
    declaration: Declaration, limits: list[range | None], arguments: tuple[Any, ...]
) -> None:
    """Refuse what ctypes would accept: extra arguments, integers that it truncates, and str pointers."""
    if len(arguments) != len(limits):
        raise ArgumentError(
            f"{_prototype(declaration)} takes {counted(len(limits), 'argument')}, got {len(arguments)}"
        )
    for name, allowed, value in zip(declaration.parameters, limits, arguments, strict=False):
        if allowed is None:
            continue
        if isinstance(value, str):
            raise ArgumentError(
                f"{_prototype(declaration)}: {name} is a str, which C has no use for; a `char*` takes bytes"
            )
        try:
            is_in_range = not hasattr(value, "__index__") or operator.index(value) in allowed
        except (RuntimeError, TypeError):  # It is an array, which ctypes will refuse.
            continue
        if not is_in_range:
            raise ArgumentError(
                f"{_prototype(declaration)}: {name} takes {allowed.start} to {allowed.stop - 1}, got {value}"
            )
