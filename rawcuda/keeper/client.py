"""`Keeper`: put, get and drop."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.core import virtual, waiting
from rawcuda.core.allocation import Allocation, no_room, with_room
from rawcuda.core.buffer import Buffer
from rawcuda.core.collector import collect
from rawcuda.core.context import BaseContext
from rawcuda.core.device import Device, devices
from rawcuda.core.layout import Layout, Order, ShapeLike
from rawcuda.core.values import dtype_from_text, dtype_to_text, kind_of
from rawcuda.errors import ArgumentError, CudaError, KeeperError, SymbolError
from rawcuda.keeper import cargo
from rawcuda.keeper.attachment import Attachment
from rawcuda.keeper.connection import check_arrival, connect, descriptors, listing
from rawcuda.keeper.keeperd import wire
from rawcuda.keeper.startup import os_errors, socket_path
from rawcuda.trees import portable
from rawcuda.trees.atlas import Atlas
from rawcuda.trees.tree import plant

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Keeper:
    """Named device memory that outlives its process, and has the same address in every process. Linux only.

    `path` is the daemon's socket: by default `RAWCUDA_KEEPER`, or else one for each user of the machine.
    Entries are as volatile as any device memory.
    """

    def __init__(self, ctx: BaseContext, *, path: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(ctx, BaseContext):
            raise ArgumentError(f"Keeper takes a Context, got {kind_of(ctx)}")
        self._context = ctx._resource
        with self._context.use():
            self._connection = connect(path)

    def put(self, name: str, value: object, *, replace: bool = False, order: Order | None = None) -> None:
        """Keep a copy of an array, a buffer, a tree, or a structure that `upload_tree` would take.

        An array lands in C order and a buffer in its own, unless `order` says otherwise.
        """
        checked_name(name)
        self._wait_for_queued_work()  # Any stream may still be writing the value, even a pinned host array.
        layout, atlas, write = cargo.pack(value, self._context, order)
        with self._filling(name, layout, atlas, replace) as buffer:
            write(buffer)

    def create(
        self, name: str, shape: ShapeLike, dtype: DTypeLike, *, replace: bool = False, order: Order = "C"
    ) -> AbstractContextManager[Buffer]:
        """A buffer for a `with` block to fill. It becomes the entry if the block ends well, and is closed."""
        return self._filling(checked_name(name), Layout.packed(shape, dtype, order), None, replace)

    def get(self, name: str, *, read_only: bool = False) -> Any:
        """The entry as a `Buffer` or `Tree`, which can be pickled. Closing that leaves the entry kept."""
        return self._get(name, None, bool(read_only))

    def drop(self, name: str) -> None:
        """Remove an entry. Its memory is freed when all who have got it have let go."""
        collect(self._context.state)
        self._connection.ask("drop", name=checked_name(name))

    def names(self) -> list[str]:
        """In sorted order."""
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

    def _get(self, name: str, generation: int | None, read_only: bool) -> Buffer:
        connection, state = self._connection, self._context.state
        with self._context.use(), descriptors() as received:
            collect(state)
            with connection.new_hold() as hold:
                entry = connection.ask(
                    "get", id=hold, received=received, name=checked_name(name), generation=generation
                )
                check_arrival(received, 1 + entry["is_tree"])
                if entry["device"] != state.device.uuid:
                    ordinal = device_for(entry, state.cu.driver).ordinal
                    raise ArgumentError(
                        f"kept entry {name!r} is on device {ordinal}, and this context is on device "
                        f"{state.device.ordinal}; get it through Context({ordinal})"
                    )
                atlas = portable.load(_whole_file(received[1])) if entry["is_tree"] else None
                layout = Layout.packed(entry["shape"], dtype_from_text(entry["dtype"]), entry["order"])
                get_handle = partial(virtual.from_descriptor, state.device, received[0])
                origin = Attachment(connection, hold, entry, state, get_handle, read_only)
            layout = Layout.packed(atlas.nbytes, "uint8") if atlas else layout
            memory = Allocation(self._context, entry["address"], layout, origin=origin, read_only=read_only)
            return plant(memory, atlas, []) if atlas else Buffer(memory)

    @contextmanager
    def _filling(self, name: str, layout: Layout, atlas: Atlas | None, replace: bool) -> Iterator[Buffer]:
        with descriptors() as sent:
            buffer, hold = self._reserve(name, layout, atlas, replace, sent)
            with buffer:
                lease = buffer._hold()  # so that the block may close its buffer
                try:
                    yield buffer
                    if atlas:
                        sent.append(self._file_of(portable.dump(atlas)))
                    self._wait_for_queued_work()
                    waiting.raise_callback_error(self._context.state)
                    self._connection.ask("publish", hold=hold, sent=sent)
                finally:
                    del lease

    def _wait_for_queued_work(self) -> None:
        """Wait for the default stream and for every stream that rawcuda has work on.

        cuCtxSynchronize would invalidate a graph capture that another library has in progress.
        """
        with self._context.use():
            waiting.for_streams(self._context.state, default_too=True)

    def _reserve(
        self, name: str, layout: Layout, atlas: Atlas | None, replace: bool, sent: list[int]
    ) -> tuple[Buffer, int]:
        """New memory at an address that the daemon chose. Its descriptor is added to `sent`."""
        connection, state = self._connection, self._context.state
        device, root = state.device, atlas.root.layout if atlas else layout

        def shared_handle() -> int:
            handle = with_room(state, layout, partial(virtual.create, device, mapped_bytes, shareable=True))
            try:
                sent.append(virtual.to_descriptor(device, handle))
            except CudaError as error:
                state.cu.unchecked.cuMemRelease(handle)
                raise error._reworded(f"{error}. Has this process run out of file descriptors?") from None
            return handle

        with self._context.use():
            collect(state)
            state.refuse_in_capture("allocate")
            step = virtual.granularity(device, shareable=True)
            mapped_bytes = max(-(-layout.nbytes // step), 1) * step
            if mapped_bytes > device.total_bytes:
                raise no_room(state, layout)
            with connection.new_hold() as hold:
                entry = connection.ask(
                    "reserve",
                    id=hold,
                    name=name,
                    replace=bool(replace),
                    device=device.uuid,
                    mapped_bytes=mapped_bytes,
                    nbytes=layout.nbytes,
                    is_tree=atlas is not None,
                    offset=atlas.root.offset if atlas else 0,
                    shape=root.shape,
                    dtype=_dtype_text(root),
                    order=root.order,
                )
                origin = Attachment(connection, hold, entry, state, shared_handle, read_only=False)
            return Buffer(Allocation(self._context, entry["address"], layout, origin=origin)), hold

    def _file_of(self, data: bytes) -> int:
        """A descriptor of a file with no name, so that large atlases cost the daemon no memory."""
        folder = socket_path(self._connection.path).parent
        with os_errors(f"write the tree's atlas in {folder}"), tempfile.TemporaryFile(dir=folder) as file:
            file.write(data)
            return os.dup(file.fileno())


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= wire.LONGEST_NAME:
        found = f"{len(name):,} characters" if isinstance(name, str) else kind_of(name)
        raise ArgumentError(f"an entry's name is a str of 1 to {wire.LONGEST_NAME} characters, got {found}")
    return name


def device_for(entry: wire.Message, driver: str | raw.Driver | None) -> Device:
    """By UUID, since ordinals differ from one process to the next."""
    for device in devices(driver=driver):
        if device.uuid == entry["device"]:
            return device
    raise KeeperError(
        f"kept entry {entry['name']!r} is on the device with UUID {entry['device']}, which this process does "
        "not see; check CUDA_VISIBLE_DEVICES and RAWCUDA_DRIVER"
    )


def _dtype_text(layout: Layout) -> str:
    text = dtype_to_text(layout.dtype)
    if len(text) > wire.LONGEST_DTYPE:
        raise ArgumentError(
            f"a kept dtype is described in {wire.LONGEST_DTYPE:,} characters, and this needs {len(text):,}"
        )
    return text


def _whole_file(descriptor: int) -> bytes:
    # Every holder shares the file's position, so this must not use it.
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
