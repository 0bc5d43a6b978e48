"""The exception with which a call of the CPU driver fails."""

from __future__ import annotations

from rawcuda import raw


class StatusError(Exception):
    """Ends a driver call with a status. The reason goes to the driver's log."""

    def __init__(self, status: int, reason: str = "") -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason


def require(condition: object, reason: str = "", status: int = raw.CUDA_ERROR_INVALID_VALUE) -> None:
    """Fail the current driver call with `status` unless the condition holds."""
    if not condition:
        raise StatusError(status, reason)
