"""Ways to call the driver that rawcuda's own layers need, and that are not part of the public `Api`."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING

from rawcuda.errors import CudaError
from rawcuda.raw.failures import logged_reason, status_name

if TYPE_CHECKING:
    from rawcuda.raw.api import Api


def bare(cu: Api, name: str) -> Callable[..., int]:
    """Return an unchecked function without `argtypes`, whose conversions cost more than the call itself.

    The function takes only bytes, None, small ints, and the results of `byref` and `c_void_p.from_param`.
    """
    return cu._resolve(cu._declaration(name), None)


def succeeds(cu: Api, name: str, *arguments: object, unless: Container[int] = ()) -> bool:
    """Call a function, and return False if its status is in `unless`. Any other failure raises CudaError."""
    status = getattr(cu.unchecked, name)(*arguments)
    if status and status not in unless:
        raise error_for(cu, name, arguments, status)
    return not status


def error_for(cu: Api, name: str, arguments: Sequence[object], status: int) -> CudaError:
    """Return the exception for a status that an unchecked or bare call has just returned."""
    return cu._failures.describe(cu._declaration(name), arguments, status)


def refusal(message: str, status: int) -> CudaError:
    """Return the exception for a call that rawcuda does not make, because the driver would fail it."""
    return CudaError(message, status, status_name(status))


def explain_address(cu: Api, address: object) -> str:
    """Return a sentence that says what an address is, for use in an error message."""
    return cu._failures.explainer.of_address(cu, address)


def has_faulted(cu: Api) -> bool:
    """Return whether an error has already reported a kernel fault, after which every call fails."""
    return cu._failures.first_fault is not None


def note_fault(cu: Api, summary: str) -> None:
    """Have later errors quote `summary` as the first kernel fault, unless they have one already."""
    cu._failures.first_fault = cu._failures.first_fault or summary


def reason_in_log(cu: Api, symbol: str, status: int, thread: int | None = None) -> str:
    """Return the reason that the driver logged for a call that has just failed on a thread, or ""."""
    return logged_reason(cu._read_log(), symbol, status, thread)
