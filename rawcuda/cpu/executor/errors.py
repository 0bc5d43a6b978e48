"""The executor's own exceptions. The driver's functions turn them into status codes."""

from __future__ import annotations

from collections.abc import Sequence

from rawcuda import raw
from rawcuda.errors import KernelErrorKind
from rawcuda.ptx.syntax import Instruction


class InvalidPtxError(Exception):
    """The module is not valid PTX, so a GPU's driver would refuse it too."""

    line = 0  # It stays 0 if no single instruction is at fault.


class UnknownInstructionError(InvalidPtxError):
    """An opcode, type or modifier is not in PTX 9.0. A later version may have it."""


class UnsupportedError(Exception):
    """An instruction is valid PTX, but the executor cannot run it."""


class FaultError(Exception):
    """A thread of a running kernel did something illegal. `lane` is the thread's index in its batch.

    Each of `notes` is one more line of the report.
    """

    def __init__(
        self,
        lane: int,
        problem: str,
        status: int = raw.CUDA_ERROR_ILLEGAL_ADDRESS,
        kind: KernelErrorKind = "other",
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(problem)
        self.lane = int(lane)
        self.status = status
        self.kind = kind
        self.notes = notes
        self.instruction: Instruction | None = None
        self.call_depth = 0

    def locate(self, instruction: Instruction, call_depth: int) -> None:
        """Record where the thread was, unless code that knew better has recorded it already."""
        if self.instruction is None:
            self.instruction, self.call_depth = instruction, call_depth
