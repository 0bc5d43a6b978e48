"""The mapping that keeps buffers and modules alive by name."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.resource import Resource
from rawcuda.errors import ArgumentError, SymbolError


class Resident(MutableMapping[str, Any]):
    """The type of `ctx.resident`. A closed entry counts as absent. Deleting an entry does not close it."""

    def __init__(self, context: Resource) -> None:
        self._context = context

    @property
    def _entries(self) -> dict[str, Closeable[Resource]]:
        with self._context.activated():
            return self._context.state.resident

    def __getitem__(self, name: str) -> Any:
        entry = self._entries.get(name)
        if entry is None:
            raise SymbolError(f"nothing is resident as {name!r}; the names are {list(self)}")
        if entry.closed:
            raise SymbolError(
                f"resident {name!r} {entry._closed_reason}. To outlast a `with Context()` block, "
                "it must be made through rawcuda.shared_context()"
            )
        return entry

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise ArgumentError(f"a resident name is a str, not {type(name).__name__}")
        if not isinstance(value, Closeable):
            raise ArgumentError(f"resident holds buffers and modules, not {type(value).__name__}")
        value._acquire_lease()
        if value._resource.state is not self._context.state:
            raise ArgumentError(f"{value!r} belongs to another context")
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        self[name]
        self._entries.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return (name for name, entry in self._entries.copy().items() if not entry.closed)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))
