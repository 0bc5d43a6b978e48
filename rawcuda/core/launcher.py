"""The fast launch: a function written for one kernel's parameters.

A launch costs the driver a few microseconds, and a Python loop over the arguments would cost as much
again. So the checks are unrolled into source text, as `dataclasses` does for `__init__`. That text
only recognises arguments which are plainly right. Everything else, and every message, is in `Launcher`.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NoReturn

import numpy as np

from rawcuda import raw
from rawcuda.core import geometry
from rawcuda.core.buffer import Buffer
from rawcuda.core.lifetime import Resource
from rawcuda.core.parameters import Number, Opaque, Parameter
from rawcuda.core.program import Program
from rawcuda.core.values import MisfitError
from rawcuda.errors import ArgumentError, ClosedError, counted

# The locals named `held...` are leases: while they live, no other thread's close frees anything.
# A block is taken out of `blocks` for the call, since the driver reads it with the GIL released.
_TEMPLATE = """
def bind(config, stream):
    def launch(*arguments):
        try:
            [{names}] = arguments
        except ValueError:
            refuse_count(arguments)
        held = pointers.ticket or pointers.ticket_or_refusal()
        held_stream = stream.lease or stream.hold()
{checks}
        try:
            block, table = taken = blocks.pop()
        except IndexError:
            block, table = taken = new_block()
        try:
            pack_into(block, 0, {names})
        except PACKING_ERRORS:
            pack_into(block, 0, *convert_all(arguments))
        if status := launch_kernel(config, function, table, None):
            retry_or_raise(status, config, table)
        blocks.append(taken)
    return launch
"""
_BUFFER_CHECK = """
        if type(a{i}) is Buffer:
            if a{i}._kind not in fitting{i} or (held{i} := a{i}._resource.lease) is None:
                held{i} = admit({i}, a{i})
            a{i} = a{i}._address{as_bytes}
        el"""
_INTEGER_CHECK = (
    "if type(a{i}) is not int and type(a{i}) not in INTEGERS:\n            a{i} = convert({i}, a{i})"
)
_FLOAT_CHECK = (
    "if type(a{i}) is not float and type(a{i}) not in REALS:\n            a{i} = convert({i}, a{i})"
)
_OTHER_CHECK = "if True:\n            a{i} = convert({i}, a{i})"

_INTEGERS = frozenset({int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])})
_REALS = _INTEGERS | {np.float16, np.float32, np.float64}

# cuda.h does not promise that a launch on an explicit stream works with another context current.
_WRONG_CONTEXT = (
    raw.CUDA_ERROR_INVALID_CONTEXT,
    raw.CUDA_ERROR_INVALID_HANDLE,
    raw.CUDA_ERROR_CONTEXT_IS_DESTROYED,
)
_SHORT_OF_RESOURCES = (raw.CUDA_ERROR_OUT_OF_MEMORY, raw.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)

Bind = Callable[[bytes, Resource], Callable[..., None]]


class Launcher:
    def __init__(
        self,
        program: Program,
        function: int,
        name: str,
        parameters: Sequence[Parameter],
        required_block: Sequence[int] | None,
    ) -> None:
        self.signature = f"{name}({', '.join(parameter.text for parameter in parameters)})"
        self._program = program
        self._function = function
        self._parameters = parameters
        self._required_block = required_block
        self._fitting: list[set[object]] = [set() for _ in parameters]

        # The driver copies each argument from where the table points, so any roomy layout will do.
        layout, self._offsets = "<", []
        for parameter in parameters:
            layout += f"{-struct.calcsize(layout) % 8}x"
            self._offsets.append(struct.calcsize(layout))
            layout += parameter.code
        self._layout = struct.Struct(layout)

    def compile(self) -> Bind:
        """A function that takes a packed configuration and its stream, and gives the launch function."""
        namespace: dict[str, Any] = {
            "Buffer": Buffer,
            "INTEGERS": _INTEGERS,
            "REALS": _REALS,
            "PACKING_ERRORS": (struct.error, OverflowError),
            "pointers": self._program.pointers,
            "function": ctypes.c_void_p.from_param(self._function),
            "launch_kernel": self._program.state.cu._bare("cuLaunchKernelEx"),
            "pack_into": self._layout.pack_into,
            "blocks": [],
            "new_block": self._new_block,
            "admit": self._admit,
            "convert": self._convert,
            "convert_all": self._convert_all,
            "refuse_count": self._refuse_count,
            "retry_or_raise": self._retry_or_raise,
            **{f"fitting{index}": kinds for index, kinds in enumerate(self._fitting)},
        }
        exec(_compiled(tuple(_check_for(index, p) for index, p in enumerate(self._parameters))), namespace)
        # Taken out, or the function and its globals would be a cycle that keeps the module loaded.
        bind: Bind = namespace.pop("bind")
        return bind

    def check_geometry(self, config: bytes) -> None:
        device = self._program.state.device
        if problem := geometry.excess(config, device, self._attribute, self._required_block):
            raise ArgumentError(f"cannot launch {self.signature}: {problem}")

    def _attribute(self, code: int) -> int:
        with self._program.use() as cu:
            cu.cuFuncGetAttribute(value := ctypes.c_int(), code, self._function)
        return value.value

    def _new_block(self) -> tuple[bytearray, bytes]:
        """Room for the arguments, and the table of pointers into it."""
        block = bytearray(self._layout.size + 1)
        start = ctypes.addressof(ctypes.c_char.from_buffer(block))
        return block, struct.pack(f"{len(self._offsets)}P", *(start + offset for offset in self._offsets))

    def _admit(self, index: int, buffer: Buffer) -> object:
        """Check a buffer of a kind that this parameter has not had before, and give its lease."""
        kind = buffer._kind
        try:
            self._parameters[index].check_buffer(buffer, self._program.state)
            lease = buffer._hold()
        except (MisfitError, ClosedError) as error:
            raise self._refusal(index, error) from None
        self._fitting[index].add(kind)
        return lease

    def _convert(self, index: int, value: object) -> Any:
        if isinstance(value, Buffer):
            self._admit(index, value)
            value = np.uint64(value._address)
        try:
            return self._parameters[index].convert(value)
        except MisfitError as error:
            raise self._refusal(index, error) from None

    def _convert_all(self, arguments: Sequence[object]) -> list[Any]:
        return [self._convert(index, value) for index, value in enumerate(arguments)]

    def _refusal(self, index: int, error: Exception) -> Exception:
        subject = f"{self.signature}: argument {index + 1} ({self._parameters[index].text})"
        if isinstance(error, ClosedError):
            return ClosedError(f"{subject} is unusable: {error}")
        return ArgumentError(f"{subject} {error}")

    def _refuse_count(self, arguments: Sequence[object]) -> NoReturn:
        wanted = counted(len(self._parameters), "argument")
        raise ArgumentError(f"{self.signature} takes {wanted}, got {len(arguments)}") from None

    def _retry_or_raise(self, status: int, config: bytes, table: bytes) -> None:
        cu = self._program.state.cu
        arguments = config, ctypes.c_void_p.from_param(self._function), table, None
        if status in _WRONG_CONTEXT:
            with self._program.use():
                status = cu._bare("cuLaunchKernelEx")(*arguments)
            if not status:
                return
        error = cu._error("cuLaunchKernelEx", (config, self._function, table, None), status)
        message = f"cannot launch {self.signature} with {geometry.show_config(config)}: {error}"
        if status in (raw.CUDA_ERROR_INVALID_VALUE, *_SHORT_OF_RESOURCES):
            self.check_geometry(config)
        if status in _SHORT_OF_RESOURCES:
            message += f"; {geometry.resources(self._attribute)}"
        raise error._reworded(message)


def _check_for(index: int, parameter: Parameter) -> str:
    if isinstance(parameter, Number):
        check = {"f": _FLOAT_CHECK, "b": _OTHER_CHECK}.get(parameter.dtype.kind, _INTEGER_CHECK)
    else:
        check = _OTHER_CHECK if isinstance(parameter, Opaque) else _INTEGER_CHECK
    check = (_BUFFER_CHECK if parameter.takes_buffers else "\n        ") + check
    return check.format(i=index, as_bytes=".to_bytes(8, 'little')" if isinstance(parameter, Opaque) else "")


@lru_cache(maxsize=256)
def _compiled(checks: tuple[str, ...]) -> CodeType:
    names = ", ".join(f"a{index}" for index in range(len(checks)))
    return compile(_TEMPLATE.format(names=names, checks="".join(checks)), "<rawcuda launch>", "exec")
