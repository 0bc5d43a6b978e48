"""Makes a new entry: reserves its address, maps new memory there, and publishes it once it is filled."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import (
    Allocation,
    ContextState,
    Resource,
    acquire_lease,
    collect,
    out_of_memory_error,
    raise_callback_error,
    retry_after_oom,
    virtual,
    wait_for_our_work,
)
from rawcuda.core.types.layout import Layout
from rawcuda.errors import CudaError, reworded
from rawcuda.keeper.attachment import Attachment
from rawcuda.keeper.connection import Connection, descriptors
from rawcuda.keeper.entry import Entry, dtype_text
from rawcuda.keeper.files import memory_file
from rawcuda.keeper.keeperd.wire import Message
from rawcuda.keeper.mapping_index import MappingIndex
from rawcuda.trees import serialization
from rawcuda.trees.tree_layout import TreeLayout


class Content(NamedTuple):
    """What an entry is to hold. For a tree or a mapping, `layout` describes the whole block as bytes."""

    layout: Layout
    fields: Message  # These describe it to the daemon.
    layout_file: bytes | None = None  # The daemon only holds this file, so a large one costs it no memory.

    @classmethod
    def of_array(cls, layout: Layout) -> Content:
        return cls(layout, _fields_of(layout))

    @classmethod
    def of_tree(cls, tree_layout: TreeLayout) -> Content:
        fields = _fields_of(tree_layout.root.layout) | {"is_tree": True, "offset": tree_layout.root.offset}
        return cls(Layout.packed(tree_layout.nbytes, "uint8"), fields, serialization.dump(tree_layout))

    @classmethod
    def of_mapping(cls, index: MappingIndex, nbytes: int, **fields: str) -> Content:
        layout = Layout.packed(nbytes, "uint8")
        return cls(layout, {**_fields_of(layout), **fields, "is_mapping": True}, index.to_bytes())


@contextmanager
def new_entry(
    context: Resource, connection: Connection, name: str, content: Content, replace: bool
) -> Iterator[Buffer]:
    """Reserve an entry, let the block fill it, and publish it once the device has finished writing."""
    with descriptors() as to_send:
        buffer, hold = _reserve(context, connection, name, content, replace, to_send)
        with buffer:
            lease = acquire_lease(buffer)  # This keeps the memory even if the block closes its buffer.
            try:
                yield buffer
                if content.layout_file is not None:
                    to_send.append(memory_file(content.layout_file))
                wait_for_queued_work(context)
                raise_callback_error(context.state)
                connection.ask("publish", hold=hold, sent=to_send)
            finally:
                del lease


def wait_for_queued_work(context: Resource) -> None:
    """Wait for the default stream and for every stream that rawcuda has work on.

    cuCtxSynchronize would invalidate a graph capture that another library has in progress.
    """
    with context.activated():
        wait_for_our_work(context.state, default_too=True)


def create_shareable(state: ContextState, layout: Layout, mapped_bytes: int, to_send: list[int]) -> int:
    """Allocate physical memory and return its handle. Its descriptor is appended to `to_send`."""
    handle = retry_after_oom(
        state, layout, partial(virtual.create, state.device, mapped_bytes, shareable=True)
    )
    try:
        to_send.append(virtual.to_descriptor(state.device, handle))
    except CudaError as error:
        state.cu.unchecked.cuMemRelease(handle)
        raise reworded(error, f"{error}. The export needs a free file descriptor; see `ulimit -n`") from None
    return handle


def _reserve(
    context: Resource, connection: Connection, name: str, content: Content, replace: bool, to_send: list[int]
) -> tuple[Buffer, int]:
    """Map new memory at an address that the daemon chooses, and return its buffer and its hold."""
    state, layout = context.state, content.layout
    with context.activated():
        collect(state)
        state.refuse_in_capture("allocate")
        granularity = virtual.granularity(state.device, shareable=True)
        mapped_bytes = max(-(-layout.nbytes // granularity), 1) * granularity
        if mapped_bytes > state.device.total_bytes:
            raise out_of_memory_error(state, layout)
        with connection.new_hold() as hold:
            reply = connection.ask(
                "reserve",
                id=hold,
                new_feature="keep a mapping" if "is_mapping" in content.fields else "",
                name=name,
                replace=bool(replace),
                device=state.device.uuid,
                mapped_bytes=mapped_bytes,
                nbytes=layout.nbytes,
                **content.fields,
            )
            entry = cast(Entry, reply)
            create_memory = partial(create_shareable, state, layout, mapped_bytes, to_send)
            source = Attachment(connection, hold, entry, state, create_memory, read_only=False)
        return Buffer(Allocation(context, entry["address"], layout, source)), hold


def _fields_of(layout: Layout) -> Message:
    dtype = dtype_text(layout.dtype)
    return {"is_tree": False, "offset": 0, "shape": layout.shape, "dtype": dtype, "order": layout.order}
