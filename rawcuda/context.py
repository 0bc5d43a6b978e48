"""The public `Context`: the core's, with the features whose code is imported when first used."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.core.buffer import Buffer
from rawcuda.core.context import BaseContext, as_device
from rawcuda.core.device import Device
from rawcuda.core.jit import JitOptions
from rawcuda.core.layout import Layout, Order, ShapeLike
from rawcuda.core.module import Module
from rawcuda.core.queues import StreamLike
from rawcuda.core.values import Array, blame
from rawcuda.errors import ArgumentError

if TYPE_CHECKING:
    import os
    from contextlib import AbstractContextManager

    from numpy.typing import DTypeLike

    from rawcuda.core.graph import Graph
    from rawcuda.core.pool import Pool
    from rawcuda.trees import Flat, Tree
    from rawcuda.trees.heap import HeapCopier


class Context(BaseContext):
    """A hold on a device's primary context, the one that PyTorch and CuPy use.

    It is never left current: every call activates it as needed, from any thread. Closing it closes all
    that was made through it, detached memory aside.
    """

    def as_buffer(self, array: object, *, stream: StreamLike = None) -> Buffer:
        """Another library's device array, or a pinned one, with no copy. The buffer keeps it alive.

        `stream` is made to wait for what that library has queued on it.
        """
        from rawcuda.core.foreign import as_buffer

        with blame("as_buffer"):
            if isinstance(array, Buffer):
                array._check_context(self._resource.state)
                return array
            return as_buffer(self._resource, array, stream)

    def pinned(self, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C") -> Array:
        """A NumPy array in pinned host memory, of undefined content. It outlives this context if need be."""
        from rawcuda.core.host import pinned

        return pinned(self._resource, Layout.packed(shape, dtype, order))

    def register(self, array: Array) -> Buffer:
        """Pin an existing array until the buffer is closed. Through that, kernels use the array itself."""
        from rawcuda.core.host import register

        return register(self._resource, array)

    def alloc_managed(self, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C") -> Buffer:
        """A buffer whose pages move to whichever side uses them; see its `as_array` and `prefetch`."""
        from rawcuda.core.host import managed

        return managed(self._resource, Layout.packed(shape, dtype, order))

    def create_pool(self, *, stream: StreamLike = None, keep_bytes: int = 1 << 30) -> Pool:
        """A pool that works in a stream's order, and keeps about `keep_bytes` of unused memory at hand."""
        from rawcuda.core.pool import Pool

        return Pool(self._resource, stream, keep_bytes)

    def open_ipc(self, handle: bytes) -> Buffer:
        """The buffer that another process's `buffer.ipc_handle()` stands for."""
        from rawcuda.core.ipc import open_handle

        return open_handle(self._resource, handle)

    def capture(self) -> AbstractContextManager[Graph]:
        """Record, and do not run, what this thread queues on the context's own stream in a `with` block."""
        from rawcuda.core.graph import capture

        return capture(self._resource)

    def link(self, *sources: str | os.PathLike[str] | bytes, **options: Any) -> Module:
        """One module from relocatable PTX, cubins, fatbins, object files and libraries.

        The options are `load`'s.
        """
        from rawcuda.core.linker import link

        if unknown := options.keys() - JitOptions._fields:
            raise ArgumentError(
                f"link has no option {unknown.pop()!r}; it has {', '.join(JitOptions._fields)}"
            )
        with self._resource.use():
            image, cubin, log = link(self.device, sources, JitOptions(**options))
            module = Module(self._resource, image, JitOptions(), cubin)
        module._resource.log = log
        return module

    def upload_tree(self, value: object) -> Tree:
        """A structure of lists, arrays and `rawcuda.trees.Struct` objects, as pointers in one block."""
        from rawcuda.trees.tree import upload_tree

        return upload_tree(self._resource, value)

    def upload_flat(self, rows: Iterable[object]) -> Flat:
        """Ragged rows of one dtype, as a buffer of their values and one of where each row starts."""
        from rawcuda.trees.flat import upload_flat

        return upload_flat(self, rows)

    def read_heap(self, address: int, shape: ShapeLike, dtype: DTypeLike) -> Array:
        """Read memory that a kernel got from `malloc`. A bad address cannot be caught, and is a fault."""
        return self._heap_copier.read(self, address, shape, dtype)

    def write_heap(self, address: int, array: object) -> None:
        """Write to memory that a kernel got from `malloc`. The address cannot be checked."""
        self._heap_copier.write(self, address, array)

    @cached_property
    def _heap_copier(self) -> HeapCopier:
        from rawcuda.trees.heap import HeapCopier

        return HeapCopier(self)


class _SharedContext(Context):
    def _invalidate(self) -> None:
        """Other code counts on it, so closing does nothing."""


_shared: dict[Device, Context] = {}


def shared_context(device: int | Device = 0, *, driver: str | raw.Driver | None = None) -> Context:
    """The same primary `Context` on every call, alive until the process ends. Closing it does nothing."""
    device = as_device(device, driver)
    if (known := _shared.get(device)) and not known._resource.state.is_alive():
        _shared.pop(device, None)
    return _shared.get(device) or _shared.setdefault(device, _SharedContext(device))
