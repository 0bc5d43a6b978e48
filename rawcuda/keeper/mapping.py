"""`KeptMapping`, which `Keeper.get` returns for an entry that holds many arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import Allocation, Closeable, acquire_lease
from rawcuda.core.types.layout import Region
from rawcuda.errors import SymbolError
from rawcuda.keeper.mapping_index import MappingIndex, layout_of_member
from rawcuda.text import counted

_MAX_NAMES_SHOWN = 5


class KeptMapping(Closeable[Allocation], Mapping[str, Buffer]):
    """A read-only mapping from names to buffers, which all lie in one kept entry.

    Each buffer is a view, which keeps the entry mapped. Closing the mapping closes them all, and leaves the
    entry kept. `{name: torch.from_dlpack(buffer) for name, buffer in mapping.items()}` is a `state_dict` that
    shares their memory.
    """

    # Buffers cannot be compared, so a mapping is equal only to itself.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, allocation: Allocation, index: bytes) -> None:
        self._resource, self._unparsed_index = allocation, index
        self._buffers: dict[str, Buffer] = {}

    @property
    def metadata(self) -> dict[str, str]:
        """The `__metadata__` of the safetensors files that the entry was loaded from."""
        return dict(self._index.metadata)

    def __getitem__(self, name: str) -> Buffer:
        acquire_lease(self)
        buffer = self._buffers.get(name)
        if buffer is None or buffer.closed:
            if (member := self._index.members.get(name)) is None:
                raise SymbolError(self._describe_missing(name))
            region = Region(self._resource.address + member["offset"], layout_of_member(member))
            buffer = self._buffers[name] = Buffer(self._resource, region)
        return buffer

    def __contains__(self, name: object) -> bool:
        return name in self._index.members

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.members)

    def __len__(self) -> int:
        return len(self._index.members)

    def __reduce__(self) -> tuple[Any, ...]:
        acquire_lease(self)
        return self._resource.source.reduce(self) or super().__reduce__()

    @cached_property
    def _index(self) -> MappingIndex:
        """The index, which is parsed on first use. A pickled buffer has its own layout, and needs none."""
        return MappingIndex.from_bytes(self._unparsed_index)

    def _describe_missing(self, name: object) -> str:
        shown = [repr(other) for other, _ in zip(self, range(_MAX_NAMES_SHOWN), strict=False)]
        others = f" and {len(self) - len(shown):,} more" if len(self) > len(shown) else ""
        found = ", ".join(shown) + others or "none"
        return f"{self._resource.source.description} has no array {name!r:.200}; it has {found}"

    def _summary(self) -> str:
        return f"of {counted(len(self), 'array')} at {self._resource.address:#x}"


def index_of(mapping: KeptMapping) -> MappingIndex:
    return mapping._index  # noqa: SLF001
