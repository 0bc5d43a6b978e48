"""Ragged rows without pointers: one buffer of values, and one of where each row starts."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.context import BaseContext
from rawcuda.core.extension import closed_on_error, resource_of, wait_for_earlier_work
from rawcuda.core.types.conversion import typed_array
from rawcuda.core.types.dtypes import Array, is_same_type
from rawcuda.core.types.numbers import error_prefix
from rawcuda.errors import ArgumentError
from rawcuda.text import describe


class Flat(NamedTuple):
    """Ragged rows in two buffers, where row `i` is `values[offsets[i] : offsets[i + 1]]`.

    The offsets are int64, and count elements.
    """

    values: Buffer
    offsets: Buffer

    def download(self) -> list[Array]:
        """Return the rows, as views of one array."""
        values = self.values.download()
        return [values[start:end] for start, end in itertools.pairwise(self.offsets.download().tolist())]

    def close(self) -> None:
        """Close both buffers."""
        self.values.close()
        self.offsets.close()

    def __enter__(self) -> Flat:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_details: object) -> None:
        self.values.__exit__(error_type)
        self.offsets.__exit__(error_type)


def upload_flat(ctx: BaseContext, rows: Iterable[Any]) -> Flat:
    """Join rows of one dtype, and upload their values and offsets."""
    arrays = list(rows) if np.iterable(rows) else []
    if not arrays:
        raise ArgumentError(
            f"upload_flat takes one row or more, to know the dtype; got {describe(rows)} with no rows"
        )
    wait_for_earlier_work(resource_of(ctx))
    dtype = _checked_row(0, arrays[0]).dtype
    if set(map(type, arrays)) != {np.ndarray} or set(map(attrgetter("dtype", "ndim"), arrays)) != {
        (dtype, 1)
    }:
        arrays = [_checked_row(index, row) for index, row in enumerate(arrays)]
        for index, row in enumerate(arrays):
            if not is_same_type(row.dtype, dtype):
                raise ArgumentError(f"rows[{index}] is {row.dtype}, but rows[0] is {dtype}")
            arrays[index] = row.view(dtype)
    offsets = np.cumsum(np.fromiter(itertools.chain([0], map(len, arrays)), np.int64))
    # Without `dtype`, NumPy would remove the padding of records.
    values = ctx.upload(np.concatenate(arrays, dtype=dtype))
    with closed_on_error(values):
        return Flat(values, ctx.upload(offsets))


def _checked_row(index: int, value: object) -> Array:
    with error_prefix(f"rows[{index}]"):
        row = typed_array(value)
    if row.ndim != 1:
        raise ArgumentError(f"rows[{index}] has shape {row.shape}, but a row has one axis")
    return row
