"""The public `Context`: the core's, plus the features whose code is imported on first use."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from rawcuda import raw
from rawcuda.core.context import BaseContext
from rawcuda.core.device import Device, api_of, as_device
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import ShapeLike
from rawcuda.raw.calls import has_faulted

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from rawcuda.core.module import Module
    from rawcuda.device_heap import HeapCopier
    from rawcuda.trees import Flat, Tree


class Context(BaseContext):
    """A reference to a device's primary context, which is the one that PyTorch and CuPy use.

    Each call makes it current and then restores the thread's own, so any thread can use it. Closing it closes
    everything that was made through it, apart from detached memory.
    """

    def compile(
        self,
        source: str | os.PathLike[str],
        options: Sequence[str] = (),
        instances: Sequence[str] = (),
        cache: bool = True,
    ) -> Module:
        """Compile CUDA C++, given as source text or as a `Path`, and load it with its types known.

        `options` are NVRTC's, and `instances` names the templates to compile, such as "axpy<float>". With
        `cache`, the result is kept on disk. Raises CompileError, with the compiler's log.
        """
        from rawcuda.nvrtc import compile_module, read_request

        request = read_request(source, options, instances)._replace(wants_c_types=True)
        return compile_module(self, request, use_cache=cache)

    def upload_tree(self, value: object) -> Tree:
        """Upload nested lists, arrays and `rawcuda.trees.Struct` objects, as pointers in one allocation."""
        from rawcuda.trees.upload import upload_tree

        return upload_tree(self._resource, value)

    def upload_flat(self, rows: Iterable[object]) -> Flat:
        """Upload ragged rows of one dtype, as a buffer of their values and a buffer of their offsets."""
        from rawcuda.trees.flat import upload_flat

        return upload_flat(self, rows)

    def read_heap(self, address: int, shape: ShapeLike, dtype: DTypeLike) -> Array:
        """Read memory that a kernel got from `malloc`. A wrong address or size is a kernel fault."""
        return self._heap_copier.read(address, shape, dtype)

    def write_heap(self, address: int, array: object) -> None:
        """Write to memory that a kernel got from `malloc`. A wrong address or size is a kernel fault."""
        self._heap_copier.write(address, array)

    @cached_property
    def _heap_copier(self) -> HeapCopier:
        from rawcuda.device_heap import HeapCopier

        return HeapCopier(self)


class _SharedContext(Context):
    """The context that `shared_context` returns. Other code relies on it, so closing it does nothing."""

    @property
    def state(self) -> ContextState:
        return self._resource.state

    def _close(self) -> bool:
        return True


_shared: dict[Device, _SharedContext] = {}


def shared_context(device: int | Device = 0, *, driver: str | raw.Driver | None = None) -> Context:
    """Return the same primary `Context` on every call. Closing it does nothing.

    It lives until the process ends, unless a kernel faults or other code resets the driver's context.
    """
    device = as_device(device, driver)
    if (known := _shared.get(device)) and known.state.is_alive():
        return known
    _forget_unusable_contexts()
    return _shared.get(device) or _shared.setdefault(device, _SharedContext(device))


def shared_contexts() -> list[Context]:
    """Return the contexts that `shared_context` is keeping alive."""
    return list(_shared.values())


def _forget_unusable_contexts() -> None:
    """Let go of the shared contexts that can never work again, so that their drivers can be collected."""
    for device, context in _shared.copy().items():
        state = context.state
        # Another thread may have replaced this context already.
        if (state.closed_reason or has_faulted(api_of(device))) and _shared.get(device) is context:
            _shared.pop(device, None)
            state.resident.clear()
            state.detached.clear()
