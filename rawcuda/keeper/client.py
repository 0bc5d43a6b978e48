"""`Keeper`, the public interface to kept entries."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from rawcuda.core.buffer import Buffer
from rawcuda.core.context import BaseContext
from rawcuda.core.extension import (
    Allocation,
    acquire_lease,
    collect,
    out_of_memory_error,
    raise_callback_error,
    resource_of,
    retry_after_oom,
    virtual,
    wait_for_our_work,
)
from rawcuda.core.types.layout import Layout, Order, ShapeLike
from rawcuda.errors import ArgumentError, CudaError, SymbolError, reworded
from rawcuda.keeper import payload
from rawcuda.keeper.attachment import Attachment
from rawcuda.keeper.connection import Connection, check_descriptors_arrived, connect, descriptors, listing
from rawcuda.keeper.entry import Entry, checked_name, dtype_text, find_device, layout_of
from rawcuda.keeper.startup import os_errors, socket_path
from rawcuda.text import describe
from rawcuda.trees import serialization
from rawcuda.trees.tree import attach_tree
from rawcuda.trees.tree_layout import TreeLayout

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Keeper:
    """Named device memory that outlives its process, and has the same address in every process. Linux only.

    A daemon holds the entries, and the first `Keeper` starts it. `path` is its socket. The default is
    `RAWCUDA_KEEPER` if that is set, and otherwise one socket for each user of the machine. Nothing is written
    to disk, so entries are lost when the daemon ends or the GPU is reset.
    """

    def __init__(self, ctx: BaseContext, *, path: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(ctx, BaseContext):
            raise ArgumentError(f"Keeper takes a Context, got {describe(ctx)}")
        self._ctx, self._context = ctx, resource_of(ctx)
        with self._context.activated():
            self._connection = connect(path)

    def put(self, name: str, value: object, *, replace: bool = False, order: Order | None = None) -> None:
        """Keep a copy of an array, a buffer, a tree, or a structure that `upload_tree` would take.

        The copy is made after the work queued so far on all of rawcuda's streams. An array is stored in C
        order and a buffer in its own order, unless `order` says otherwise.

        Raises NameTakenError if the name is in use and `replace` is false.
        """
        checked_name(name)
        self._wait_for_queued_work()  # Any stream may still be writing the value, even a pinned host array.
        layout, tree_layout, write = payload.prepare(value, self._context, order)
        with self._new_entry(name, layout, tree_layout, replace) as buffer:
            write(buffer)

    def create(
        self, name: str, shape: ShapeLike, dtype: DTypeLike, *, replace: bool = False, order: Order = "C"
    ) -> AbstractContextManager[Buffer]:
        """Give a `with` block a new buffer to fill, which becomes the entry if the block raises nothing.

        The buffer is closed after the block. Raises NameTakenError as `put` does.
        """
        return self._new_entry(checked_name(name), Layout.packed(shape, dtype, order), None, replace)

    def get(self, name: str, *, read_only: bool = False) -> Any:
        """Map an entry into this process, and return it as a `Buffer` or a `Tree`.

        The result can be pickled, and closing it leaves the entry kept. Raises SymbolError if there is no
        such entry.
        """
        return attach(self._ctx, self._connection, name, generation=None, read_only=bool(read_only))

    def drop(self, name: str) -> None:
        """Remove an entry. Its memory is freed once every process has closed its buffers over it."""
        collect(self._context.state)
        self._connection.ask("drop", name=checked_name(name))

    def names(self) -> list[str]:
        """Return the names of the entries, in sorted order."""
        entries = listing(self._connection)["entries"]
        # An older daemon can list a name twice while it is being replaced.
        return sorted({entry["name"] for entry in entries if entry["state"] == "kept"})

    def __contains__(self, name: object) -> bool:
        try:
            self._connection.describe(checked_name(name))
        except (ArgumentError, SymbolError):
            return False
        return True

    def __repr__(self) -> str:
        return f"<Keeper at {self._connection.path}>"

    @contextmanager
    def _new_entry(
        self, name: str, layout: Layout, tree_layout: TreeLayout | None, replace: bool
    ) -> Iterator[Buffer]:
        """Reserve an entry, let the block fill it, and publish it once the device has finished writing."""
        with descriptors() as to_send:
            buffer, hold = self._reserve(name, layout, tree_layout, replace, to_send)
            with buffer:
                lease = acquire_lease(buffer)  # This keeps the memory even if the block closes its buffer.
                try:
                    yield buffer
                    if tree_layout:
                        to_send.append(self._unnamed_file(serialization.dump(tree_layout)))
                    self._wait_for_queued_work()
                    raise_callback_error(self._context.state)
                    self._connection.ask("publish", hold=hold, sent=to_send)
                finally:
                    del lease

    def _wait_for_queued_work(self) -> None:
        """Wait for the default stream and for every stream that rawcuda has work on.

        cuCtxSynchronize would invalidate a graph capture that another library has in progress.
        """
        with self._context.activated():
            wait_for_our_work(self._context.state, default_too=True)

    def _reserve(
        self, name: str, layout: Layout, tree_layout: TreeLayout | None, replace: bool, to_send: list[int]
    ) -> tuple[Buffer, int]:
        """Map new memory at an address that the daemon chooses, and return its buffer and its hold.

        The memory's file descriptor is appended to `to_send`.
        """
        connection, state = self._connection, self._context.state
        device, root = state.device, tree_layout.root.layout if tree_layout else layout

        def create_memory() -> int:
            handle = retry_after_oom(
                state, layout, partial(virtual.create, device, mapped_bytes, shareable=True)
            )
            try:
                to_send.append(virtual.to_descriptor(device, handle))
            except CudaError as error:
                state.cu.unchecked.cuMemRelease(handle)
                advice = "The export needs a free file descriptor; see `ulimit -n`"
                raise reworded(error, f"{error}. {advice}") from None
            return handle

        with self._context.activated():
            collect(state)
            state.refuse_in_capture("allocate")
            granularity = virtual.granularity(device, shareable=True)
            mapped_bytes = max(-(-layout.nbytes // granularity), 1) * granularity
            if mapped_bytes > device.total_bytes:
                raise out_of_memory_error(state, layout)
            with connection.new_hold() as hold:
                reply = connection.ask(
                    "reserve",
                    id=hold,
                    name=name,
                    replace=bool(replace),
                    device=device.uuid,
                    mapped_bytes=mapped_bytes,
                    nbytes=layout.nbytes,
                    is_tree=tree_layout is not None,
                    offset=tree_layout.root.offset if tree_layout else 0,
                    shape=root.shape,
                    dtype=dtype_text(root),
                    order=root.order,
                )
                entry = cast(Entry, reply)
                source = Attachment(connection, hold, entry, state, create_memory, read_only=False)
            return Buffer(Allocation(self._context, entry["address"], layout, source)), hold

    def _unnamed_file(self, data: bytes) -> int:
        """Write a tree's layout to a temporary file and return its descriptor.

        The daemon only holds the descriptor, so a large layout costs it no memory.
        """
        folder = socket_path(self._connection.path).parent
        with os_errors(f"write the tree's layout in {folder}"), tempfile.TemporaryFile(dir=folder) as file:
            file.write(data)
            return os.dup(file.fileno())


def attach(
    ctx: BaseContext, connection: Connection, name: str, *, generation: int | None, read_only: bool
) -> Buffer:
    """Map an entry and return it as a buffer or a tree.

    If `generation` is given, raise SymbolError when the name now belongs to another generation.
    """
    context = resource_of(ctx)
    state = context.state
    with context.activated(), descriptors() as received:
        collect(state)
        with connection.new_hold() as hold:
            reply = connection.ask(
                "get", id=hold, received=received, name=checked_name(name), generation=generation
            )
            entry = cast(Entry, reply)
            check_descriptors_arrived(received, 1 + entry["is_tree"])
            if entry["device"] != state.device.uuid:
                ordinal = find_device(name, entry["device"], state.cu.driver).ordinal
                raise ArgumentError(
                    f"kept entry {name!r} is on device {ordinal}, and this context is on device "
                    f"{state.device.ordinal}; get it through Context({ordinal})"
                )
            tree_layout = serialization.load(_read_whole_file(received[1])) if entry["is_tree"] else None
            layout = Layout.packed(tree_layout.nbytes, "uint8") if tree_layout else layout_of(entry)
            import_memory = partial(virtual.from_descriptor, state.device, received[0])
            source = Attachment(connection, hold, entry, state, import_memory, read_only)
        memory = Allocation(context, entry["address"], layout, source, read_only=read_only)
        return attach_tree(memory, tree_layout, []) if tree_layout else Buffer(memory)


def _read_whole_file(descriptor: int) -> bytes:
    # All processes that have this descriptor share its file position, so the read must not use it.
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
