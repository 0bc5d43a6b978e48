"""Textures, which kernels read through the filtering hardware, and surfaces, which they also write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from rawcuda import raw
from rawcuda.core.buffer import Buffer, as_buffer
from rawcuda.core.interop.kernel_argument import KernelArgument, PackedArgument, ParameterSlot
from rawcuda.core.launch.parameters import Integer, Opaque
from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.cuda_array import CudaArray, check_limits
from rawcuda.core.operands import Operands
from rawcuda.core.ordering.streams import StreamLike, resolve_stream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.transfer import array_copy
from rawcuda.core.transfer.host_source import convert_in_order, device_can_write
from rawcuda.core.types.conversion import array_for_layout, output_for_layout, typed_array
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout
from rawcuda.core.types.location import is_foreign_array
from rawcuda.core.types.numbers import ConversionError, error_prefix
from rawcuda.core.types.sampling import Sampling
from rawcuda.core.types.texels import Texels
from rawcuda.errors import ArgumentError
from rawcuda.text import counted

# This is the resource that holds a texture's texels, and how the driver is told of it.
_Backing: TypeAlias = tuple[Resource, raw.CUDA_RESOURCE_DESC]


class _TexelObject(Closeable[Resource], KernelArgument):
    """What a texture and a surface share. Each is a handle for kernels, which keeps some memory alive."""

    __slots__ = ("_argument", "_texels")
    _texels: Texels
    _kind: str
    # To the compiler both kinds of handle are `unsigned long long`. Only stated types can tell them apart.
    _other_types: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in NumPy's order, with the channels as a last axis if there are several."""
        return self._texels.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of one channel."""
        return self._texels.layout.dtype

    @property
    def channels(self) -> int:
        """The number of values in each texel."""
        return self._texels.channels

    @property
    def handle(self) -> int:
        """The number that a kernel gets, to put in a struct or a table. It keeps nothing alive."""
        self._resource.require_keepalive()
        return int.from_bytes(self._argument.data, "little")

    def _create(
        self,
        context: Resource,
        memory: Resource,
        create: Callable[..., None],
        destroy: Callable[..., None],
        *descriptions: object,
    ) -> None:
        """Have the driver make the object, and make the resource that owns it."""
        state, layout = context.state, self._texels.layout
        with context.activated(memory):
            state.refuse_in_capture(f"create a {self._kind}")
            create(handle := raw.CUtexObject(), *descriptions)
            # A CUDA array must outlast its objects. A buffer's memory is freed when the buffer is closed.
            needs = None if isinstance(memory, Allocation) else memory.acquire_lease()
            self._resource = Resource(
                context,
                f"a {self._kind} ({layout})",
                partial(state.call, destroy, handle),
                needs=needs,
                nbytes=layout.nbytes if needs else 0,
            )
        self._resource.add_targets([memory])
        self._argument = PackedArgument(bytes(handle), (self._resource,))

    def _as_argument(self, slot: ParameterSlot, user: Resource, is_strided: bool) -> PackedArgument:
        if isinstance(slot, Integer):
            fits = 2**64 - 1 in slot.allowed and not any(name in slot.text for name in self._other_types)
        else:
            fits = isinstance(slot, Opaque) and slot.takes_pointers  # Only its size is known.
        if not fits:
            wanted = f"cuda{self._kind.title()}Object_t"
            raise ConversionError(f"got {self._resource.label}, which needs a parameter of type {wanted}")
        self._check_context(user.state)
        return self._argument

    def _check_context(self, state: ContextState) -> None:
        if self._resource.state is not state:
            raise ConversionError(f"got {self._resource.label} of another context")

    def _summary(self) -> str:
        return str(self._texels.layout)


class Surface(_TexelObject):
    """An array that kernels read and write through a `cudaSurfaceObject_t`. `ctx.surface` makes one."""

    __slots__ = ("_array",)
    _kind, _other_types = "surface", ("cudaTextureObject_t", "CUtexObject")

    def __init__(self, context: Resource, layout: Layout, channels: int) -> None:
        self._texels, cu = Texels.checked(layout, channels), context.state.cu
        self._array = array = CudaArray(context, self._texels, "surface")
        self._create(context, array, cu.cuSurfObjectCreate, cu.cuSurfObjectDestroy, array.describe())
        array.close_with(self._resource)

    def write(self, array: object, *, stream: StreamLike = None) -> None:
        """Copy a host array of this shape and dtype into the surface, and wait for the copy.

        The copy comes after all of rawcuda's earlier work. With `stream`, it comes after that stream's alone.
        """
        with Submission(resolve_stream(self._resource, stream), self._resource) as job:
            after = None if stream is None else job.stream
            content = convert_in_order(self._resource, array, self._content, after)
            array_copy.write(job, self._array, content, after_all=stream is None)

    def download(self, out: Array | None = None, *, stream: StreamLike = None) -> Array:
        """Return the surface's content in a new NumPy array, or in `out`. This waits as `write` does."""
        with error_prefix(self._resource.label):
            target = None if out is None else output_for_layout(out, self._texels.layout)
        with Submission(resolve_stream(self._resource, stream), self._resource) as job:
            content = array_copy.read(job, self._array, after_all=stream is None)
        if out is None or target is None:
            return content
        np.copyto(target, content)
        return out

    def copy_from(self, source: object, *, stream: StreamLike = None) -> None:
        """Copy from a device array of the same shape and dtype, asynchronously."""
        with error_prefix("copy_from"):
            self._copy(source, stream, is_write=True)

    def copy_to(self, target: object, *, stream: StreamLike = None) -> None:
        """Copy to a device array of the same shape and dtype, asynchronously."""
        with error_prefix("copy_to"):
            self._copy(target, stream, is_write=False)

    def _content(self, array: object) -> Array:
        with error_prefix(self._resource.label):
            if isinstance(array, Buffer) or is_foreign_array(array):
                raise ConversionError("is written from host data; for a device array, use copy_from")
            return np.ascontiguousarray(array_for_layout(array, self._texels.layout))

    def _copy(self, other: object, stream: StreamLike, *, is_write: bool) -> None:
        with Submission(resolve_stream(self._resource, stream, [other]), self._resource) as job:
            operands = Operands(job)
            region = operands.add(other, writes=not is_write)
            operands.secure()
            array_copy.queue_with_device(job, self._array, region, is_write=is_write)


class Texture(_TexelObject):
    """An array that kernels sample through a `cudaTextureObject_t`. `ctx.texture` makes one."""

    __slots__ = ()
    _kind, _other_types = "texture", ("cudaSurfaceObject_t", "CUsurfObject")

    def __init__(self, context: Resource, data: object, channels: int | None, sampling: Sampling) -> None:
        cu = context.state.cu
        with error_prefix("texture"):
            if is_foreign_array(data):
                data = as_buffer(context, data)
            if isinstance(data, Surface):
                memory, source = self._over_surface(context, data, channels)
            elif isinstance(data, Buffer):
                memory, source = self._over_buffer(context, data, channels, sampling)
            else:
                memory, source = self._with_copy(context, data, channels, sampling)
        options = sampling.describe(self._texels)
        self._create(context, memory, cu.cuTexObjectCreate, cu.cuTexObjectDestroy, source, options, None)

    def _over_surface(self, context: Resource, surface: Surface, channels: int | None) -> _Backing:
        surface._check_context(context.state)
        if channels not in (None, surface.channels):
            raise ConversionError(
                f"got channels={channels!r} for a surface with {counted(surface.channels, 'channel')}"
            )
        self._texels = surface._texels
        return surface._resource, surface._array.describe()

    def _over_buffer(
        self, context: Resource, buffer: Buffer, channels: int | None, sampling: Sampling
    ) -> _Backing:
        state, address = context.state, buffer._address
        buffer._check_context(state)
        self._texels = texels = Texels.checked(buffer._layout, channels)
        if problem := next(_buffer_violations(state, address, texels, sampling), None):
            raise ArgumentError(f"cannot make a texture over {buffer._label}: {problem}")
        check_limits(state, texels, "texture", is_linear=True)
        if len(texels.shape) == 1:
            source = raw.CUDA_RESOURCE_DESC(raw.CU_RESOURCE_TYPE_LINEAR)
            memory: Any = source.res.linear
            memory.sizeInBytes = texels.row_bytes
        else:
            source = raw.CUDA_RESOURCE_DESC(raw.CU_RESOURCE_TYPE_PITCH2D)
            memory = source.res.pitch2D
            (memory.height, memory.width), memory.pitchInBytes = texels.shape, _pitch_of(state, texels)
        memory.devPtr, memory.format, memory.numChannels = address, texels.format, texels.channels
        return buffer._resource, source

    def _with_copy(
        self, context: Resource, data: object, channels: int | None, sampling: Sampling
    ) -> _Backing:
        content = convert_in_order(context, data, lambda value: np.asarray(typed_array(value), order="C"))
        self._texels = Texels.checked(Layout.packed(content.shape, content.dtype), channels)
        sampling.describe(self._texels)  # A bad option is refused before any memory is taken.
        array = CudaArray(context, self._texels, "texture")
        with Submission(resolve_stream(context, None), array) as job:
            # The CUDA array is new, so only its source can have earlier work to wait for.
            array_copy.write(job, array, content, after_all=device_can_write(job.state, content))
        return array, array.describe()


def _buffer_violations(
    state: ContextState, address: int, texels: Texels, sampling: Sampling
) -> Iterator[str]:
    """Yield the rules of textures over ordinary memory that a buffer breaks."""
    if len(texels.shape) == 3:
        yield (
            "such a texture has 1 or 2 dimensions; pass channels= if the last axis holds channels, "
            "or else copy the buffer to a ctx.surface and make a texture of that"
        )
    if not texels.has_packed_rows:
        yield f"the texels of a row must be contiguous, and the strides are {texels.layout.strides}"
    if address % (alignment := state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT)):
        yield f"the address must be a multiple of {alignment} bytes, and is {address:#x}"
    if len(texels.shape) == 1:
        modes = sampling.address if isinstance(sampling.address, list | tuple) else [sampling.address]
        if sampling.filter == "linear" or sampling.normalized or any(m in ("wrap", "mirror") for m in modes):
            yield (
                "in one dimension it is read with tex1Dfetch, which has no filter, no wrapping and no "
                "normalized coordinates; pass buffer[None] and use tex2D, or pass a host array"
            )
        return
    pitch = _pitch_of(state, texels)
    if pitch % (alignment := state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT)):
        yield (
            f"the distance between rows must be a multiple of {alignment} bytes, and is {pitch:,}; "
            "pad the rows, as pitched=True does"
        )
    limit = state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_PITCH)
    if not texels.row_bytes <= pitch <= limit:
        yield f"the distance between rows must be {texels.row_bytes:,} to {limit:,} bytes, and is {pitch:,}"


def _pitch_of(state: ContextState, texels: Texels) -> int:
    """Return the distance between the rows of a 2-dimensional buffer. One row can be given any."""
    if texels.shape[0] > 1:
        return texels.layout.strides[0]
    alignment = state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT)
    return texels.row_bytes + -texels.row_bytes % alignment
