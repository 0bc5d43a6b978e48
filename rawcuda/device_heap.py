"""Reads and writes memory that a kernel got from `malloc`. The driver will not copy it, so a kernel does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rawcuda.core.context import BaseContext
from rawcuda.core.extension import resource_of, wait_for_earlier_work
from rawcuda.core.types.conversion import typed_array
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import ShapeLike
from rawcuda.core.types.location import exact_address
from rawcuda.core.types.numbers import error_prefix
from rawcuda.errors import AddressError
from rawcuda.shipped import ptx_path

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_BLOCK, _MAX_BLOCKS = 256, 1024
_KEEP_BYTES = 1 << 20


class HeapCopier:
    """Copies between the device heap and the host, through a temporary buffer.

    Like `Buffer.download` and `Buffer.write`, a copy waits only for rawcuda's own earlier work.
    The temporary buffer comes from a pool, because `cuMemFree` would wait for the whole context.
    """

    def __init__(self, ctx: BaseContext) -> None:
        self._context, self._stream = resource_of(ctx), ctx.stream
        self._kernel = ctx.load(ptx_path("heap")).kernels["copy_bytes"]
        self._pool = ctx.create_pool(keep_bytes=_KEEP_BYTES)

    def read(self, address: int, shape: ShapeLike, dtype: DTypeLike) -> Array:
        source = _checked_address(address)
        wait_for_earlier_work(self._context)
        with self._pool.alloc(shape, dtype) as staging:
            self._copy(staging.address, source, staging.nbytes)
            return staging.download(stream=self._stream)

    def write(self, address: int, array: object) -> None:
        target = _checked_address(address)
        wait_for_earlier_work(self._context)
        with error_prefix("write_heap"):
            content = typed_array(array)
        with self._pool.alloc(content.shape, content.dtype) as staging:
            staging.write(content, stream=self._stream)
            self._copy(target, staging.address, staging.nbytes)
            self._stream.synchronize()

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        self._kernel.launch(target, source, nbytes, grid=min(nbytes // _BLOCK + 1, _MAX_BLOCKS), block=_BLOCK)


def _checked_address(value: int) -> int:
    if not (address := exact_address(value)):
        raise AddressError(
            "the address is null; malloc gives that when ctx.limits['malloc_heap_size'] is used up"
        )
    return address
