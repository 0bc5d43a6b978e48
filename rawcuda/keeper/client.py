"""`Keeper`, the public interface to kept entries."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rawcuda.core.buffer import Buffer
from rawcuda.core.context import BaseContext
from rawcuda.core.extension import Allocation, Resource, collect, resource_of, virtual
from rawcuda.core.types.layout import Layout, Order, ShapeLike
from rawcuda.errors import ArgumentError, ClosedError, SymbolError
from rawcuda.keeper import models, offloading, payload
from rawcuda.keeper.attachment import Attachment
from rawcuda.keeper.checkpoint import Checkpoint
from rawcuda.keeper.connection import Connection, connect, listing
from rawcuda.keeper.entry import checked_name, layout_of
from rawcuda.keeper.files import read_whole
from rawcuda.keeper.mapping import KeptMapping
from rawcuda.keeper.publishing import Content, new_entry, wait_for_queued_work
from rawcuda.text import describe
from rawcuda.trees import serialization
from rawcuda.trees.tree import attach_tree

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Keeper:
    """Named device memory that outlives its process, and has the same address in every process. Linux only.

    A daemon holds the entries, and the first `Keeper` starts it. `path` is its socket. The default is
    `RAWCUDA_KEEPER` if that is set, and otherwise one socket for each user of the machine. Nothing is written
    to disk, so entries are lost when the keeper is stopped or the GPU is reset.
    """

    def __init__(self, ctx: BaseContext, *, path: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(ctx, BaseContext):
            raise ArgumentError(f"Keeper takes a Context, got {describe(ctx)}")
        self._context, self._is_closed = resource_of(ctx), False
        with self._context.activated():
            self._connection = connect(path)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._is_closed

    def put(self, name: str, value: object, *, replace: bool = False, order: Order | None = None) -> None:
        """Keep a copy of an array, a buffer, a mapping of names to those, or a tree or other structure.

        The copy is made after the work queued so far on all of rawcuda's streams. An array is stored in C
        order and a buffer in its own order, unless `order` says otherwise. A mapping becomes one entry, in
        which arrays that share memory are stored once.

        Raises NameTakenError if the name is in use and `replace` is false.
        """
        connection, name = self._open_connection(), checked_name(name)
        wait_for_queued_work(self._context)  # Any stream may still be writing it, even a pinned host array.
        content, write = payload.prepare(value, self._context, order)
        with new_entry(self._context, connection, name, content, replace) as buffer:
            write(buffer)

    def create(
        self, name: str, shape: ShapeLike, dtype: DTypeLike, *, replace: bool = False, order: Order = "C"
    ) -> AbstractContextManager[Buffer]:
        """Give a `with` block a new buffer to fill, which becomes the entry if the block raises nothing.

        The buffer is closed after the block. Raises NameTakenError as `put` does.
        """
        content = Content.of_array(Layout.packed(shape, dtype, order))
        return new_entry(self._context, self._open_connection(), checked_name(name), content, replace)

    def get(self, name: str, *, read_only: bool = False) -> Any:
        """Map an entry into this process, and return it as a `Buffer`, a `KeptMapping` or a `Tree`.

        The result can be pickled, and closing it leaves the entry kept. An offloaded entry is first brought
        back to the device. Raises SymbolError if there is no such entry.
        """
        connection = self._open_connection()
        return attach(
            self._context, connection, checked_name(name), generation=None, read_only=bool(read_only)
        )

    def load(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Keep the tensors of a safetensors file, or of a model's folder, as a mapping that `get` returns.

        If the same unchanged files are kept under this name, nothing is read. If they have changed, they are
        loaded again. Of several processes that call this at once, one loads and the others wait.

        Raises ArgumentError for a damaged file, OSError for one that cannot be read, and NameTakenError if
        something else has the name and `replace` is false.
        """
        connection, name = self._open_connection(), checked_name(name)
        models.load(self._context, connection, name, Checkpoint(_checked_path(path)), replace)

    def save(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write an array or a mapping to a safetensors file. If that fails, the path is left as it was.

        An array is saved under the entry's name. Raises ArgumentError for what the format cannot hold.
        """
        connection, name, file = self._open_connection(), checked_name(name), _checked_path(path)
        if os.fsdecode(path).endswith("/"):  # A Path drops the slash, and would name a file instead.
            raise ArgumentError(
                f"save takes a file and not a folder, as in {str(file / 'model.safetensors')!r}"
            )
        models.save(self._context, connection, name, file)

    def offload(self, name: str) -> None:
        """Move an entry to host memory. The next `get` brings it back, at the same address.

        Raises KeeperError if any process holds the entry, or gets it before the move is complete.
        """
        with self._context.activated():
            offloading.offload(self._context.state, self._open_connection(), checked_name(name))

    def drop(self, name: str) -> None:
        """Remove an entry. Its memory is freed once every process has closed its buffers over it."""
        collect(self._context.state)
        self._open_connection().ask("drop", name=checked_name(name))

    def names(self) -> list[str]:
        """Return the names of the entries, in sorted order."""
        entries = listing(self._open_connection())["entries"]
        # An older daemon can list a name twice while it is being replaced.
        return sorted({entry["name"] for entry in entries if entry["state"] == "kept"})

    def close(self) -> None:
        """Stop using the keeper. Its entries stay, and what `get` has returned stays valid.

        The process disconnects once its last `Keeper` and its last kept buffer are closed.
        """
        was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self._connection.remove_user()

    def __contains__(self, name: object) -> bool:
        connection = self._open_connection()
        try:
            connection.describe(checked_name(name))
        except (ArgumentError, SymbolError):
            return False
        return True

    def __enter__(self) -> Self:
        self._open_connection()
        return self

    def __exit__(self, *_details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}Keeper at {self._connection.path}>"

    def _open_connection(self) -> Connection:
        if self._is_closed:
            raise ClosedError(f"this Keeper at {self._connection.path} was closed")
        return self._connection


def attach(
    context: Resource, connection: Connection, name: str, *, generation: int | None, read_only: bool
) -> Buffer | KeptMapping:
    """Map an entry and return it as a buffer, a mapping or a tree.

    If `generation` is given, raise SymbolError when the name now belongs to another generation.
    """
    state = context.state
    with context.activated():
        collect(state)
        with offloading.hold_on_device(state, connection, name, generation) as held:
            entry, (memory_descriptor, *others) = held.entry, held.descriptors
            layout_file = read_whole(others[0]) if others else b""
            tree_layout = serialization.load(layout_file) if entry["is_tree"] else None
            layout = Layout.packed(tree_layout.nbytes, "uint8") if tree_layout else layout_of(entry)
            import_memory = partial(virtual.from_descriptor, state.device, memory_descriptor)
            source = Attachment(connection, held.hold, entry, state, import_memory, read_only)
            held.is_taken_over = True
        memory = Allocation(context, entry["address"], layout, source, read_only=read_only)
    if tree_layout:
        return attach_tree(memory, tree_layout, [])
    return KeptMapping(memory, layout_file) if entry.get("is_mapping") else Buffer(memory)


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a path must be a str or a Path, got {describe(path)}")
    text = os.fsdecode(path)
    with suppress(UnicodeEncodeError):
        if text and b"\0" not in os.fsencode(text):
            return Path(text)
    raise ArgumentError(f"{text!r:.200} is not a valid path")
