"""Memory that a kernel got from `malloc`. The driver will not copy it, so a kernel does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rawcuda.core.context import BaseContext
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import ShapeLike
from rawcuda.core.types.location import exact_address
from rawcuda.errors import AddressError
from rawcuda.shipped import ptx_path

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_BLOCK, _MOST_BLOCKS = 256, 1024


class HeapCopier:
    def __init__(self, ctx: BaseContext) -> None:
        self._kernel = ctx.load(ptx_path("heap")).kernels["copy_bytes"]

    def read(self, ctx: BaseContext, address: int, shape: ShapeLike, dtype: DTypeLike) -> Array:
        source = _checked(address)
        with ctx.alloc(shape, dtype) as staging:
            self._copy(ctx, staging.address, source, staging.nbytes)
            return staging.download()

    def write(self, ctx: BaseContext, address: int, array: object) -> None:
        target = _checked(address)
        with ctx.upload(array) as staging:
            self._copy(ctx, target, staging.address, staging.nbytes)

    def _copy(self, ctx: BaseContext, target: int, source: int, nbytes: int) -> None:
        # Like any other read or write, this comes after earlier work on every stream.
        ctx.synchronize()
        self._kernel.launch(
            target, source, nbytes, grid=min(nbytes // _BLOCK + 1, _MOST_BLOCKS), block=_BLOCK
        )
        ctx.synchronize()


def _checked(value: int) -> int:
    if not (address := exact_address(value)):
        raise AddressError(
            "the address is null; malloc gives that when ctx.limits['malloc_heap_size'] is used up"
        )
    return address
