"""The one description of a kernel's arguments, and the general way to check and pack them."""

from __future__ import annotations

import ctypes
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from rawcuda.core.adapters import ADAPTERS, adapter_for
from rawcuda.core.buffer import Buffer
from rawcuda.core.interop.array_import import import_for_call
from rawcuda.core.interop.kernel_argument import KernelArgument, Pointee
from rawcuda.core.launch.parameters import Parameter
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.types.layout import Region
from rawcuda.core.types.location import is_foreign_array
from rawcuda.core.types.numbers import ConversionError
from rawcuda.errors import ArgumentError, ClosedError, LayoutWarning
from rawcuda.text import counted, describe
from rawcuda.user_code import stack_level_of_user


class Slot:
    """A parameter's place among the packed arguments, and the kinds of array that it is known to accept.

    The general path checks an array in full, and then notes its kind here. The launch stubs accept exactly
    the kinds that are noted, so they need no rules of their own.
    """

    def __init__(self, parameter: Parameter, offset: int) -> None:
        self.parameter, self.offset = parameter, offset
        self.type_keys: set[object] = set()  # These are the keys of buffers that fit.
        self.strided_type_keys: set[object] = set()  # These fit only with `strided=True`.
        # For each adapter, this maps a library's dtype to the bits that must be zero in an array's address.
        self.address_masks: tuple[dict[object, int], ...] = tuple({} for _ in ADAPTERS)
        self.has_warned = False


class Converted(NamedTuple):
    """One argument's bytes. While this object lives, so does the memory that they point to."""

    data: bytes
    resources: Sequence[Resource] = ()
    keepalives: Sequence[object] = ()
    region: Region | None = None  # Only another library's array has this.
    arrays: Sequence[object] = ()  # This has another library's array, and whatever keeps that valid.


class PackedArguments(NamedTuple):
    """All of a launch's arguments. `table` points into `memory`, and is what the driver takes."""

    memory: bytearray
    table: Any
    arguments: list[Converted]
    module: object  # This is the module's keepalive.


class ArgumentLayout:
    """The parameters of one kernel, and where each argument goes. Every launch path is derived from this."""

    def __init__(self, module: Resource, name: str, parameters: Sequence[Parameter]) -> None:
        self.signature = f"{name}({', '.join(parameter.text for parameter in parameters)})"
        self._module = module
        # The driver copies each argument from where the table points, so these offsets are our own.
        self.slots: list[Slot] = []
        self.nbytes = 0
        for parameter in parameters:
            self.slots.append(Slot(parameter, self.nbytes))
            self.nbytes += parameter.nbytes + -parameter.nbytes % 8

    def new_block(self) -> tuple[bytearray, Any]:
        """Return memory for the arguments, and the table of pointers into it."""
        memory = bytearray(self.nbytes + 1)  # ctypes cannot take the address of no bytes.
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        return memory, (ctypes.c_void_p * len(self.slots))(*(start + slot.offset for slot in self.slots))

    def pack(self, arguments: Sequence[object], job: Submission, is_strided: bool) -> PackedArguments:
        """Check and pack all the arguments for some work.

        Raises ArgumentError or ClosedError for a bad one.
        """
        if len(arguments) != len(self.slots):
            raise ArgumentError(
                f"{self.signature} takes {counted(len(self.slots), 'argument')}, got {len(arguments)}"
            )
        packed = PackedArguments(*self.new_block(), [], self._module.require_keepalive())
        for index, (slot, value) in enumerate(zip(self.slots, arguments, strict=True)):
            packed.arguments.append(converted := self.pack_one(index, value, job, is_strided))
            packed.memory[slot.offset : slot.offset + len(converted.data)] = converted.data
        if note_arguments := job.state.capabilities.note_arguments:
            regions = {index: each.region for index, each in enumerate(packed.arguments) if each.region}
            note_arguments(ctypes.addressof(packed.table), arguments, regions)
        return packed

    def pack_one(self, index: int, value: object, job: Submission, is_strided: bool) -> Converted:
        """Check and convert one argument of any kind."""
        if self.slots[index].parameter.takes_pointers and type(value) is not int and is_foreign_array(value):
            held_before = len(job.held)
            return self._import(index, value, job, is_strided)._replace(
                arrays=[value, *job.held[held_before:]]
            )
        return self.convert(index, value, is_strided)

    def convert(self, index: int, value: object, is_strided: bool) -> Converted:
        """Check and convert one argument that is not another library's array."""
        slot = self.slots[index]
        try:
            if not isinstance(value, KernelArgument):
                return Converted(slot.parameter.convert(value))
            type_key = value._type_key if isinstance(value, Buffer) else None
            data, resources = value._as_argument(slot.parameter, self._module, is_strided)
            if type_key is not None:
                (slot.strided_type_keys if is_strided else slot.type_keys).add(type_key)
            return Converted(data, resources, [resource.require_keepalive() for resource in resources])
        except (ConversionError, ClosedError) as error:
            raise self._argument_error(index, error) from None

    def _import(self, index: int, array: Any, job: Submission, is_strided: bool) -> Converted:
        slot = self.slots[index]
        try:
            address, layout = region = import_for_call(job, array)
            slot.parameter.check_pointee(pointee := Pointee(region, f"{describe(array)} ({layout})"))
            if not is_strided:
                pointee.require_addressable()
        except (ConversionError, ClosedError) as error:
            raise self._argument_error(index, error) from None
        if layout.order == "F" and not is_strided and not slot.has_warned:
            slot.has_warned = True
            warnings.warn(
                f"{self._name_of(index)} got {pointee.label} in Fortran order, which is how a transposed "
                "array looks. The kernel reads its memory as it lies. Pass a contiguous copy, or "
                "strided=True if that is meant",
                LayoutWarning,
                stacklevel=stack_level_of_user(),
            )
        # The stubs check neither an array's context nor whether it is lazily conjugated.
        if (adapter := adapter_for(array)) and job.state.is_primary and layout.dtype.kind != "c":
            dtype = operator.attrgetter(adapter.probes.dtype)(array)
            slot.address_masks[ADAPTERS.index(adapter)][dtype] = (
                slot.parameter.alignment_for(layout.dtype) - 1
            )
        return Converted(address.to_bytes(8, "little"), region=region)

    def _name_of(self, index: int) -> str:
        return f"{self.signature}: argument {index + 1} ({self.slots[index].parameter.text})"

    def _argument_error(self, index: int, error: Exception) -> Exception:
        if isinstance(error, ClosedError):
            return ClosedError(f"{self._name_of(index)} is unusable: {error}")
        return ArgumentError(f"{self._name_of(index)} {error}")
