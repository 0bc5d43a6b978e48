"""One kernel's launch functions, and all that they turn to when an argument is not plainly right."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rawcuda import raw
from rawcuda.core import geometry
from rawcuda.core.buffer import Buffer, Compound
from rawcuda.core.lifetime import Resource
from rawcuda.core.limits import KernelLimits
from rawcuda.core.parameters import Opaque, Parameter
from rawcuda.core.program import Program
from rawcuda.core.queues import AnyQueue, Submission, queue_for
from rawcuda.core.unrolled import launch_code
from rawcuda.core.values import MisfitError, is_foreign, kind_of
from rawcuda.errors import ArgumentError, ClosedError, counted

_MISSING = object()
_NUMPY_INTEGERS = frozenset(np.dtype(code).type for code in np.typecodes["AllInteger"])

# cuda.h does not promise that a launch on an explicit stream works with another context current.
_WRONG_CONTEXT = (
    raw.CUDA_ERROR_INVALID_CONTEXT,
    raw.CUDA_ERROR_INVALID_HANDLE,
    raw.CUDA_ERROR_CONTEXT_IS_DESTROYED,
)
_BAD_GEOMETRY = (raw.CUDA_ERROR_INVALID_VALUE, raw.CUDA_ERROR_INVALID_CLUSTER_SIZE)
_SHORT_OF_RESOURCES = (raw.CUDA_ERROR_OUT_OF_MEMORY, raw.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)


class _Holding(bytes):
    """A struct's bytes, which keep what they point to alive for as long as the launch has them."""

    uses: list[Resource]
    tickets: list[object]


class Packed(NamedTuple):
    """Arguments that are ready for the driver."""

    memory: bytearray
    table: Any  # of pointers into that
    uses: list[Resource]
    tickets: list[object]


class Factories(NamedTuple):
    prepared: Callable[[bytes, AnyQueue], Callable[..., None]]  # takes a packed configuration and its stream
    one_shot: Callable[[], Callable[..., None]]


class Launcher:
    def __init__(
        self,
        program: Program,
        function: int,
        name: str,
        parameters: Sequence[Parameter],
        limits: KernelLimits,
    ) -> None:
        self.signature = f"{name}({', '.join(parameter.text for parameter in parameters)})"
        self._program = program
        self.function = function
        self._parameters = parameters
        self._limits = limits
        self._fitting: list[set[object]] = [set() for _ in parameters]

        # The driver copies each argument from where the table points, so any roomy layout will do.
        layout, self._offsets = "@", []
        for parameter in parameters:
            layout += f"{-struct.calcsize(layout) % 8}x"
            self._offsets.append(struct.calcsize(layout))
            layout += parameter.code
        self._layout = struct.Struct(layout)

    def compile(self) -> Factories:
        program, state = self._program, self._program.state
        namespace: dict[str, Any] = {
            "Buffer": Buffer,
            "MISSING": _MISSING,
            "NO_EXTRA": (),
            "NUMPY_INTEGERS": _NUMPY_INTEGERS,
            "NUMPY_REALS": _NUMPY_INTEGERS | {np.float16, np.float32, np.float64},
            "PACKING_ERRORS": (struct.error, OverflowError),
            "admit": self._admit,
            "convert": self._convert,
            "convert_all": self._convert_all,
            "context_id": state.id,
            "get_id": state.calls.get_id,
            "id_arguments": state.id_arguments,
            "id_now": state.id_now,
            "is_foreign": is_foreign,
            "launch_slowly": self._launch_slowly,
            "launch_with_options": self._launch_with_options,
            "launch_kernel": state.calls.launch,
            "new_block": self._new_block,
            "own_queue": state,
            "pack_config": geometry.pack_config,
            "pack_eight": geometry.CONFIG.pack,
            "pack_into": self._layout.pack_into,
            "pointers": program.pointers,
            "program": program,
            "queue_for": queue_for,
            "refuse_count": self._refuse_count,
            "retry_or_raise": self._retry_or_raise,
            "verify": state.verify,
            **{f"fitting{index}": kinds for index, kinds in enumerate(self._fitting)},
            **{f"usual{index}": _MISSING for index in range(len(self._fitting))},
        }
        exec(launch_code(self._parameters), namespace)
        # Taken out, or the functions and their globals would be a cycle that keeps the module loaded.
        return Factories(namespace.pop("make_prepared"), namespace.pop("make_one_shot"))

    def check_geometry(self, config: bytes) -> None:
        if problem := self._limits.excess(config):
            raise ArgumentError(f"cannot launch {self.signature}: {problem}")

    def pack(self, arguments: Sequence[object], as_buffer: Callable[[object], Buffer]) -> Packed:
        """All that the unrolled functions do to arguments, and what they leave out."""
        if len(arguments) != len(self._parameters) or (arguments and arguments[-1] is _MISSING):
            self._refuse_count(*arguments)
        uses: list[Resource] = [self._program]
        values, tickets = [], [self._program.ticket_or_refusal()]
        for index, (parameter, value) in enumerate(zip(self._parameters, arguments, strict=True)):
            if parameter.takes_buffers and type(value) is not int and is_foreign(value):
                try:
                    value = as_buffer(value)
                except MisfitError as error:
                    raise self._refusal(index, error) from None
            if parameter.takes_buffers and isinstance(value, Buffer):
                known = value._kind in self._fitting[index] and value._resource.ticket
                tickets.append(known or self._admit(index, value)[0])
                uses.append(value._resource)
                values.append(
                    value._address.to_bytes(8, "little") if isinstance(parameter, Opaque) else value._address
                )
            else:
                values.append(self._convert(index, value))
                tickets.append(values[-1])
                uses += getattr(values[-1], "uses", ())
        memory, table = self._new_memory()
        self._layout.pack_into(memory, 0, *values)
        return Packed(memory, table, uses, tickets)

    def _launch_with_options(
        self, arguments: Sequence[object], queue: AnyQueue, *dimensions: Any, **options: Any
    ) -> None:
        if unknown := options.keys() - {"elements", "cooperative", "cluster"}:
            raise ArgumentError(
                f"a launch has no option {unknown.pop()!r}; a kernel's arguments go by position"
            )
        if config := self._limits.configure(queue.stream, *dimensions, **options):
            self._launch_slowly(config, queue, *arguments)
        else:
            self.check_only(queue, *arguments)

    def check_only(self, queue: AnyQueue, *arguments: object) -> None:
        """A launch over no elements runs nothing, but should not hide a mistake until there are some."""
        from rawcuda.core.foreign import visit

        with Submission(queue, self._program) as job:
            self.pack(arguments, partial(visit, job))

    def _launch_slowly(self, config: bytes, queue: AnyQueue, *arguments: object) -> None:
        """For other libraries' arrays and streams, and during a capture."""
        from rawcuda.core.foreign import visit

        with Submission(queue, self._program) as job:
            packed = self.pack(arguments, partial(visit, job))
            call = (
                geometry.on_stream(config, job.stream),
                ctypes.c_void_p.from_param(self.function),
                ctypes.byref(packed.table),
                None,
            )
            if status := job.state.calls.launch(*call):
                self._retry_or_raise(status, config, call)
            if job.recording:
                job.recording.add_launch(job.stream, self, config, packed.uses)

    def _new_memory(self) -> tuple[bytearray, Any]:
        """Room for the kernel's arguments, and a table of pointers into it."""
        memory = bytearray(self._layout.size + 1)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        return memory, (ctypes.c_void_p * len(self._offsets))(*(start + offset for offset in self._offsets))

    def _new_block(self, config: bytes) -> tuple[bytearray, tuple[object, ...]]:
        """That room, and the driver call's own arguments."""
        memory, table = self._new_memory()
        ready_config = ctypes.byref(raw.CUlaunchConfig.from_buffer_copy(config))
        return memory, (ready_config, ctypes.c_void_p.from_param(self.function), ctypes.byref(table), None)

    def _admit(self, index: int, buffer: Buffer) -> tuple[object, object]:
        """Check a buffer of a kind that this parameter has not had before, and give its ticket and kind."""
        kind = buffer._kind
        try:
            self._parameters[index].check_buffer(buffer, self._program.state)
            ticket = buffer._resource.ticket_or_refusal()
        except (MisfitError, ClosedError) as error:
            raise self._refusal(index, error) from None
        self._fitting[index].add(kind)
        return ticket, kind

    def _convert(self, index: int, value: object) -> Any:
        try:
            if isinstance(value, Buffer):
                raise MisfitError(f"is no pointer, but got {value._label}")
            parameter = self._parameters[index]
            if isinstance(value, Compound) and isinstance(parameter, Opaque):
                return self._pack(parameter, value)
            return parameter.convert(value)
        except (MisfitError, ClosedError) as error:
            raise self._refusal(index, error) from None

    def _pack(self, parameter: Opaque, value: Compound) -> bytes:
        if value._nbytes() != parameter.nbytes:
            raise MisfitError(
                f"takes {counted(parameter.nbytes, 'byte')}, got {kind_of(value)} of {value._nbytes():,}"
            )
        try:
            data, targets = value._pack(self._program.parent, may_upload=False)
        except ArgumentError as error:
            raise MisfitError(f"cannot be passed: {error}") from None
        packed = _Holding(data)
        packed.uses = [target._resource for target in targets.values()]
        packed.tickets = [resource.ticket_or_refusal() for resource in packed.uses]
        return packed

    def _convert_all(self, *arguments: object) -> list[Any]:
        return [self._convert(index, value) for index, value in enumerate(arguments)]

    def _refusal(self, index: int, error: Exception) -> Exception:
        subject = f"{self.signature}: argument {index + 1} ({self._parameters[index].text})"
        if isinstance(error, ClosedError):
            return ClosedError(f"{subject} is unusable: {error}")
        return ArgumentError(f"{subject} {error}")

    def _refuse_count(self, *arguments: object) -> NoReturn:
        given = sum(argument is not _MISSING for argument in arguments)
        wanted = counted(len(self._parameters), "argument")
        raise ArgumentError(f"{self.signature} takes {wanted}, got {given}")

    def _retry_or_raise(self, status: int, config: bytes, call: tuple[object, ...]) -> None:
        state, shown = self._program.state, (config, self.function, *call[2:])
        if status in _WRONG_CONTEXT or status in _BAD_GEOMETRY:
            if status in _BAD_GEOMETRY:
                self.check_geometry(config)  # which may also give the kernel more shared memory
            with self._program.use():
                status = state.calls.launch(*call)
            if not status:
                return
        error = state.cu._error("cuLaunchKernelEx", shown, status)
        message = f"cannot launch {self.signature} with {geometry.show_config(config)}: {error}"
        if status in _SHORT_OF_RESOURCES:
            self.check_geometry(config)
            message += f"; {geometry.resources(self._limits.attribute)}"
        elif status == raw.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
            *block, shared_bytes = geometry.CONFIG.unpack(config)[3:7]
            processors = state.device._attribute(raw.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
            message += (
                f"; {self._limits.occupancy(block, shared_bytes) * processors:,} such blocks can run at once"
            )
        raise error._reworded(message)
