"""Lets the CPU driver's kernels use PyTorch's host tensors in place, for the length of one launch."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawcuda import raw
from rawcuda.debug.foreign_arrays import storage_of
from rawcuda.debug.libraries.checked_module import Argument
from rawcuda.spans import NEAR_NULL, Span

_BEYOND_HOST_MEMORY = 1 << 48


@contextmanager
def registered(cu: raw.Api, arguments: Sequence[Argument]) -> Iterator[None]:
    """Register the storage of each tensor that a launch is given, or whose address it is given.

    Nothing is copied, so views and aliased arguments behave as they do on a GPU. `cu` is the driver
    behind debug mode, which would otherwise take the launch's line for the one that allocated the tensors.
    """
    tensors = [argument.array for argument in arguments if argument.region]
    tensors += _tensors_at(_possible_addresses(arguments))
    storages = [storage for storage in map(storage_of, tensors) if storage and storage.nbytes]
    with ExitStack() as undo:
        for span in _merged(storages):
            cu.cuMemHostRegister(span.start, span.nbytes, 0)
            undo.callback(cu.unchecked.cuMemHostUnregister, span.start)
        yield


def _possible_addresses(arguments: Sequence[Argument]) -> NDArray[np.int64]:
    """Return the 64-bit integers in the arguments and their tensors that could be addresses, in order."""
    parts = [np.zeros(0, np.int64)]
    for argument in arguments:
        tensor: Any = argument.array
        if tensor is None and len(argument.data) == 8:
            parts.append(np.frombuffer(argument.data, np.int64))
        elif tensor is not None and str(tensor.dtype) in ("torch.int64", "torch.uint64"):
            parts.append(tensor.numpy(force=True).ravel().view(np.int64))
    numbers = np.concatenate(parts)
    return np.sort(numbers[(numbers >= NEAR_NULL) & (numbers < _BEYOND_HOST_MEMORY)])


def _tensors_at(addresses: NDArray[np.int64]) -> list[object]:
    """Return the live tensors whose storage has one of some sorted addresses."""
    if not len(addresses) or (torch := sys.modules.get("torch")) is None:
        return []
    kinds, found = (torch.Tensor, torch.nn.Parameter), []
    for tensor in gc.get_objects():  # PyTorch keeps no list of its tensors.
        if type(tensor) in kinds and tensor.is_cpu and tensor.layout == torch.strided:
            with suppress(RuntimeError):  # The tensors inside `torch.vmap` and the like have no storage.
                start = (storage := tensor.untyped_storage()).data_ptr()
                low, high = addresses.searchsorted([start, start + storage.nbytes()])
                found += [tensor] if low < high else []
    return found


def _merged(storages: Iterable[Span]) -> list[Span]:
    """Return spans that cover the storages and do not overlap. Two tensors can wrap one NumPy array."""
    merged: list[Span] = []
    for storage in sorted(storages, key=lambda span: span.start):
        if merged and storage.start < merged[-1].end:
            merged[-1].nbytes = max(merged[-1].end, storage.end) - merged[-1].start
        else:
            merged.append(Span(storage.start, storage.nbytes, ""))
    return merged
