"""The public `Context`: the core's, with the features whose code is imported when first used."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from rawcuda import raw
from rawcuda.core.context import BaseContext
from rawcuda.core.device import Device, as_device
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import ShapeLike

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from rawcuda.device_heap import HeapCopier
    from rawcuda.trees import Flat, Tree


class Context(BaseContext):
    """A hold on a device's primary context, the one that PyTorch and CuPy use.

    It is never left current: every call activates it as needed, from any thread. Closing it closes all
    that was made through it, detached memory aside.
    """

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
        from rawcuda.device_heap import HeapCopier

        return HeapCopier(self)


class _SharedContext(Context):
    """The context that `shared_context` gives. Other code counts on it, so closing it does nothing."""

    def _close(self) -> bool:
        return True


_shared: dict[Device, Context] = {}


def shared_context(device: int | Device = 0, *, driver: str | raw.Driver | None = None) -> Context:
    """The same primary `Context` on every call, alive until the process ends. Closing it does nothing."""
    device = as_device(device, driver)
    if (known := _shared.get(device)) and not known._resource.state.is_alive():
        _shared.pop(device, None)
    return _shared.get(device) or _shared.setdefault(device, _SharedContext(device))
