"""Sees each driver call in debug mode, and holds what the interceptors share."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rawcuda import raw
from rawcuda.core.extension import ContextBarrier, FastCalls
from rawcuda.debug.extents import extents, names_memory
from rawcuda.debug.mode.interceptors import contexts
from rawcuda.debug.mode.interceptors.table import INTERCEPTORS
from rawcuda.debug.mode.ledger import Ledger
from rawcuda.debug.mode.options import Options
from rawcuda.debug.mode.places import here
from rawcuda.errors import CudaError, KernelError
from rawcuda.raw.arguments import declarations, reader
from rawcuda.raw.declare import Declaration
from rawcuda.raw.failures import show_call, status_name
from rawcuda.spans import Span

LOG = logging.getLogger("rawcuda.driver")


class Monitor:
    def __init__(self, front: raw.Driver, cu: raw.Api, options: Options) -> None:
        self.front = front  # the driver that programs see
        self.cu, self.options = cu, options
        self.calls = FastCalls(cu)
        self.ledger: Ledger = Ledger(options.quarantine_bytes)
        self.declared: list[tuple[Span, bool]] = []  # and whether each is writable
        self.unchecked_count = 0
        self.launching = threading.RLock()
        self.process = os.getpid()

    def resolve(self, symbol: str, version: int, argtypes: Sequence[Any] | None) -> Callable[..., int] | None:
        plain = self.cu.driver.resolve(symbol, version, argtypes)
        if plain is None:
            return None
        declaration = declarations()[symbol, version]
        read = reader(declaration, is_bare=argtypes is None)
        interceptor = INTERCEPTORS.get(declaration.name)
        checks_extents = not interceptor and names_memory(declaration)

        def traced(*arguments: Any) -> int:
            if os.getpid() != self.process:  # the driver refuses a forked child, and our locks may be held
                return plain(*arguments)
            status = -1
            try:
                if interceptor:
                    real = getattr(self.cu.unchecked, declaration.name)
                    # An interceptor makes calls of its own, which must not invalidate the program's captures.
                    mode = self.calls.relax_capture_mode()
                    try:
                        status = _status_of(partial(interceptor, self, real, *read(arguments)))
                    finally:
                        self.calls.restore_capture_mode(mode)
                elif checks_extents and self._strays(declaration, read(arguments)):
                    status = raw.CUDA_ERROR_INVALID_VALUE
                else:
                    status = plain(*arguments)
            except KernelError as error:
                status = error.code
                raise
            finally:
                if status >= 0 and LOG.isEnabledFor(logging.DEBUG):
                    outcome = status_name(status) if status else "CUDA_SUCCESS"
                    LOG.debug("%s: %s -> %s", here(), show_call(declaration, read(arguments)), outcome)
            return status

        return traced

    def wait_for_all_streams(self) -> int:
        """Wait for all work in the current context without invalidating a capture, and return a status."""
        mode = self.calls.relax_capture_mode()
        try:
            with self.ledger.lock:
                record = contexts.record_of(self)
                barrier = record.barrier = record.barrier or ContextBarrier(self.cu)
            barrier.wait()
        except CudaError as error:
            return error.code
        finally:
            self.calls.restore_capture_mode(mode)
        return raw.CUDA_SUCCESS

    def _strays(self, declaration: Declaration, values: list[Any]) -> bool:
        for _, address, nbytes in extents(declaration, values):
            block = self.ledger.blocks.find(address)
            is_wrong = block and (block.freed or not block.usable.holds(address, nbytes))
            if block and block.hides_bounds and is_wrong:
                return True
        return False


def _status_of(call: Callable[[], int]) -> int:
    try:
        return call()
    except KernelError:
        raise
    except CudaError as error:
        return error.code
