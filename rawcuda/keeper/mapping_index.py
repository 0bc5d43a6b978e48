"""The index of a kept mapping, which says where each array lies. docs/keeper-protocol.md has its format."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import NamedTuple, NotRequired, TypedDict

from rawcuda.core.types.dtypes import dtype_from_text
from rawcuda.core.types.layout import Layout, Order
from rawcuda.errors import KeeperError
from rawcuda.keeper.entry import dtype_text

FORMAT = 1
ALIGNMENT = 256  # This is what cuMemAlloc gives, and what libraries such as cuBLAS work fastest with.

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Member(TypedDict):
    """One array of a mapping. Its offset is in bytes, from the start of the entry."""

    name: str
    offset: int
    nbytes: int
    shape: list[int]
    dtype: str
    order: Order
    # A tensor of 4-bit or 6-bit floats is kept as bytes. This is its dtype and shape in a safetensors file.
    packed: NotRequired[tuple[str, list[int]]]


class MappingIndex(NamedTuple):
    """A mapping's members by name, and the metadata of the safetensors files that it was loaded from."""

    members: dict[str, Member]
    metadata: dict[str, str]

    @classmethod
    def from_bytes(cls, data: bytes) -> MappingIndex:
        content = json.loads(data)
        if content["format"] != FORMAT:
            raise KeeperError(
                f"the mapping is in format {content['format']}, and this rawcuda reads {FORMAT}; upgrade it"
            )
        return cls({member["name"]: member for member in content["arrays"]}, content["metadata"])

    def to_bytes(self) -> bytes:
        """Return JSON with each member on a line of its own, where the C header can find it by its name."""
        lines = ",".join(f"\n{_encode(member)}" for member in self.members.values())
        text = f'{{"format":{FORMAT},"metadata":{_encode(self.metadata)},"arrays":[{lines}]}}'
        return text.encode(errors="surrogatepass")


def new_member(name: str, offset: int, layout: Layout) -> Member:
    """Describe an array without gaps. Raise ArgumentError if its dtype cannot be kept."""
    return Member(
        name=name,
        offset=offset,
        nbytes=layout.nbytes,
        shape=list(layout.shape),
        dtype=dtype_text(layout.dtype),
        order=layout.order,
    )


def layout_of_member(member: Member) -> Layout:
    return _layout(tuple(member["shape"]), member["dtype"], member["order"])


def aligned(offset: int) -> int:
    """Return the first offset from this one on at which an array may start."""
    return offset + -offset % ALIGNMENT


@lru_cache(maxsize=1024)  # A model has many tensors, but few shapes.
def _layout(shape: tuple[int, ...], dtype: str, order: Order) -> Layout:
    return Layout.packed(shape, dtype_from_text(dtype), order)
