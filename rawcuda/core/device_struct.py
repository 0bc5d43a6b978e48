"""The base of host values whose bytes hold device pointers."""

from __future__ import annotations

from rawcuda.core.buffer import Buffer
from rawcuda.core.interop.kernel_argument import KernelArgument, PackedArgument, ParameterSlot
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.types.conversion import pointer_advice
from rawcuda.core.types.dtypes import DeclaresDType
from rawcuda.core.types.numbers import ConversionError
from rawcuda.errors import ArgumentError
from rawcuda.text import describe


class DeviceStruct(KernelArgument, DeclaresDType):
    """A struct that kernels take by value, and that a global takes whole.

    `rawcuda.trees.Struct` implements it.
    """

    def _nbytes(self) -> int:
        raise NotImplementedError

    def _pack(self, context: Resource, *, may_upload: bool) -> tuple[bytes, dict[int, Buffer]]:
        """Return the struct's bytes, and the buffers that they point into, by the offset of each pointer.

        With `may_upload`, host data that the struct points to is uploaded. Without it, that is refused.
        """
        raise NotImplementedError

    def _as_argument(self, slot: ParameterSlot, user: Resource, is_strided: bool) -> PackedArgument:
        if not slot.is_struct:
            raise slot.refusal(self)
        slot.require_size(describe(self), self._nbytes())
        try:
            data, targets = self._pack(user.context, may_upload=False)
        except ArgumentError as error:
            raise ConversionError(f"cannot be passed: {error}") from None
        return PackedArgument(data, [target._resource for target in targets.values()])


@pointer_advice.register
def _advice_for_struct(_value: DeviceStruct) -> str:
    return "ctx.upload_tree() puts a structure on the device, and ctx.upload() an array"
