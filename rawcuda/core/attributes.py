"""Attributes of a device or a kernel, as a mapping."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache

from rawcuda import raw
from rawcuda.errors import CudaError, SymbolError

# A driver gives these statuses for an attribute that is newer than itself, or that the device lacks.
_UNKNOWN = (raw.CUDA_ERROR_INVALID_VALUE, raw.CUDA_ERROR_UNSUPPORTED_LIMIT, raw.CUDA_ERROR_NOT_SUPPORTED)


class Attributes(Mapping[str, int]):
    """Maps the lower-case names of a driver enum to values, which the driver gives at each look-up."""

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


@cache
def _codes(enum_name: str, prefix: str) -> Mapping[str, int]:
    from rawcuda.ptx.names import SymbolTable  # This would slow down `import rawcuda`.

    members = getattr(raw, enum_name).__members__
    codes = {name.removeprefix(prefix).lower(): int(code) for name, code in members.items()}
    del codes["max"]  # This member only counts the others.
    return SymbolTable("attribute", enum_name, codes)
