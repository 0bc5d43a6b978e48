"""The mapping that keeps buffers and modules alive by name."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from itertools import islice
from typing import Any

from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.resource import Resource
from rawcuda.errors import ArgumentError, SymbolError

_MAX_LISTED_NAMES = 20


class Resident(MutableMapping[str, Any]):
    """The type of `ctx.resident`. A closed entry counts as absent. Deleting an entry does not close it."""

    def __init__(self, context: Resource) -> None:
        self._context = context

    @property
    def _entries(self) -> dict[str, Closeable[Resource]]:
        with self._context.activated():
            return self._context.state.resident

    def __getitem__(self, name: str) -> Any:
        entry = self._entries.get(name) if isinstance(name, str) else None
        if entry is None:
            # `in` and `get` come here too, so the message must not cost time for every name.
            first = list(islice(self._entries.items(), _MAX_LISTED_NAMES))
            listed = [known for known, held in first if not held.closed]
            verb = "are" if len(first) == len(self._entries) else "include"
            raise SymbolError(f"nothing is resident as {name!r}; the names {verb} {listed}")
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
