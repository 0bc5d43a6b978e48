"""A driver enum of attributes, as a mapping from lower-case names to their present values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from ctypes import c_size_t
from functools import cache, partial
from typing import TYPE_CHECKING

from rawcuda import raw
from rawcuda.errors import CudaError, SymbolError
from rawcuda.ptx.names import SymbolTable

if TYPE_CHECKING:
    from rawcuda.core.lifetime import Resource

# How a driver answers for an attribute that is newer than itself, or that the device lacks.
_UNKNOWN = (raw.CUDA_ERROR_INVALID_VALUE, raw.CUDA_ERROR_UNSUPPORTED_LIMIT, raw.CUDA_ERROR_NOT_SUPPORTED)


class Attributes(Mapping[str, int]):
    def __init__(self, enum_name: str, prefix: str, read: Callable[[int], int]) -> None:
        self._codes = _codes(enum_name, prefix)
        self._read = read

    def __getitem__(self, name: str) -> int:
        try:
            return self._read(self._codes[name])
        except CudaError as error:
            if error.code not in _UNKNOWN:
                raise
            raise SymbolError(f"this driver or device has no {name!r}") from error

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._codes if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


class Limits(Attributes):
    """A context's limits, which can also be assigned."""

    def __init__(self, context: Resource) -> None:
        super().__init__("CUlimit", "CU_LIMIT_", partial(_limit, context))
        self._context = context

    def __setitem__(self, name: str, value: int) -> None:
        code = self._codes[name]
        with self._context.use() as cu:
            try:
                cu.cuCtxSetLimit(code, value)
            except CudaError as error:
                first_use = {"malloc_heap_size": "malloc", "printf_fifo_size": "printf"}.get(name)
                if error.code == raw.CUDA_ERROR_INVALID_VALUE and first_use:
                    raise error._reworded(f"{error}. Set {name} before any kernel uses {first_use}") from None
                raise


def _limit(context: Resource, code: int) -> int:
    with context.use() as cu:
        cu.cuCtxGetLimit(value := c_size_t(), code)
    return value.value


@cache
def _codes(enum_name: str, prefix: str) -> SymbolTable[int]:
    members = getattr(raw, enum_name).__members__
    codes = {name.removeprefix(prefix).lower(): int(code) for name, code in members.items()}
    del codes["max"]  # counts the others
    return SymbolTable("attribute", enum_name, codes)
