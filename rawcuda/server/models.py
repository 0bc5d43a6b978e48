"""The kept models whose tensors a client has handles to."""

from __future__ import annotations

from dataclasses import dataclass

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import Resource, region_of, resource_of
from rawcuda.keeper.mapping import KeptMapping
from rawcuda.spans import OverlappingSpans, Span


@dataclass
class _Model:
    key: tuple[int, bool]  # This is the entry's generation, and whether it is mapped read-only.
    mapping: KeptMapping
    handles: int = 0


@dataclass(eq=False)
class _Tensor(Span):
    handle: int


class OpenModels:
    """Keeps each model attached once, for as long as some handle names one of its tensors.

    Attaching a model reads its whole index, which would be too slow to do for each tensor.
    """

    def __init__(self) -> None:
        self._by_key: dict[tuple[int, bool], _Model] = {}
        self._by_memory: dict[Resource, _Model] = {}
        self._tensors: dict[int, _Tensor] = {}
        self._spans = OverlappingSpans[_Tensor]()

    def attached(self, key: tuple[int, bool]) -> KeptMapping | None:
        return self._by_key[key].mapping if key in self._by_key else None

    def holds(self, buffer: Buffer) -> bool:
        """Return whether a buffer lies in one of these models."""
        return resource_of(buffer) in self._by_memory

    def handle_at(self, address: int) -> int | None:
        """Return the handle of the smallest tensor that contains an address."""
        return next((tensor.handle for tensor in self._spans.around(address) if tensor.nbytes), None)

    def add(self, key: tuple[int, bool], mapping: KeptMapping, handle: int, tensor: Buffer) -> None:
        """Note that a handle names a tensor of a model."""
        model = self._by_key.setdefault(key, _Model(key, mapping))
        self._by_memory[resource_of(mapping)] = model
        model.handles += 1
        self._tensors[handle] = span = _Tensor(region_of(tensor).address, tensor.nbytes, "", handle)
        self._spans.add(span)

    def discard(self, handle: int, memory: Resource) -> None:
        """Forget a handle if it names a tensor, and close the model if that was its last."""
        if span := self._tensors.pop(handle, None):
            self._spans.discard(span)
            model = self._by_memory[memory]
            model.handles -= 1
            if not model.handles:
                del self._by_memory[memory], self._by_key[model.key]
                model.mapping.close()
