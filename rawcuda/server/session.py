"""The server's methods, which docs/serve.md describes. `rpc` checks requests against their annotations."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

import rawcuda
from rawcuda.core.extension import api_of, closed_on_error, resource_of
from rawcuda.core.types.conversion import array_of
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.numbers import error_prefix
from rawcuda.errors import AddressError, ArgumentError, ClosedError
from rawcuda.keeper.connection import Connection, connected
from rawcuda.keeper.entry import checked_name
from rawcuda.keeper.holding import describe_with_index
from rawcuda.keeper.startup import socket_path
from rawcuda.nvrtc import load_file
from rawcuda.raw.calls import has_faulted
from rawcuda.server.conversions import (
    dtype_name,
    parse_data_dtype,
    parse_dtype,
    parse_order,
    parse_path,
    to_array,
    to_message,
)
from rawcuda.server.framing import Message
from rawcuda.server.models import OpenModels
from rawcuda.server.timeouts import Deadline, LaunchThread

VERSION = 1
METHODS: dict[str, Callable[..., Any]] = {}

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Object = TypeVar("_Object", rawcuda.Buffer, rawcuda.Module)
_MAX_FIRST_HANDLE = 2**31 - 1


def method(function: _Method) -> _Method:
    """Make a method of `Session` callable by clients."""
    METHODS[function.__name__] = function
    return function


class Session:
    """One client's context, and the buffers and modules that it refers to by integer handles."""

    def __init__(self, open_context: Callable[[], rawcuda.Context]) -> None:
        self._open_context = open_context
        self._objects: dict[int, rawcuda.Buffer | rawcuda.Module] = {}
        self._handles: dict[object, int] = {}  # This finds a buffer's handle by its allocation.
        self._models = OpenModels()
        self._first_handle = self._next_handle = 1
        self._launch_thread = LaunchThread()
        self._last_kernel = ""
        self._deadline = Deadline(None)  # It belongs to the request in progress.

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Run a method, once any earlier launch has been queued, so that requests stay in order."""
        self._deadline = Deadline(arguments.get("timeout"), self._describe_running_kernel)
        if name != "hello":
            self._launch_thread.finish(self._deadline, "This request was not carried out")
        return METHODS[name](self, **arguments)

    def _describe_running_kernel(self) -> str:
        describe_kernel = api_of(self.ctx.device).capabilities.describe_running_kernel
        running = describe_kernel() if describe_kernel else ""
        return running or (self._last_kernel and f"kernel {self._last_kernel} was launched last")

    @cached_property
    def ctx(self) -> rawcuda.Context:
        """The context. It is opened by the first request, so that a failure becomes that request's reply."""
        return self._open_context()

    @property
    def has_context(self) -> bool:
        return "ctx" in vars(self)

    @property
    def has_faulted(self) -> bool:
        """Whether a kernel has faulted, after which only a new server can work."""
        return self.has_context and has_faulted(api_of(self.ctx.device))

    @method
    def hello(self, version: int = VERSION, first_handle: int = 1) -> dict[str, Any]:
        """Check the protocol's version, and set the first handle unless one has been given out already."""
        if version != VERSION:
            raise ArgumentError(f"this server speaks version {VERSION} of the protocol, not {version}")
        if first_handle > _MAX_FIRST_HANDLE:
            raise ArgumentError(f"first_handle must be at most {_MAX_FIRST_HANDLE}, got {first_handle}")
        device = self.ctx.device
        if self._next_handle == self._first_handle:
            self._first_handle = self._next_handle = max(first_handle, self._next_handle)
        return {
            "version": VERSION,
            "rawcuda": rawcuda.__version__,
            "process": os.getpid(),
            "device": device.name,
        }

    @method
    def load(self, path: str | None = None, data: Array | None = None) -> dict[str, Any]:
        if (path is None) == (data is None):
            raise ArgumentError("load takes either a path or data")
        module = (
            load_file(self.ctx, parse_path(path or "")) if data is None else self.ctx.load(data.tobytes())
        )
        return {"module": self._add(module)}

    @method
    def alloc(self, shape: list[Any], dtype: str, order: str = "C", pitched: bool = False) -> dict[str, Any]:
        return self._describe(
            self.ctx.zeros(shape, parse_dtype(dtype), order=parse_order(order), pitched=pitched)
        )

    @method
    def upload(
        self,
        data: Array,
        shape: list[Any],
        dtype: str,
        order: str = "C",
        device_order: str | None = None,
        pitched: bool = False,
    ) -> dict[str, Any]:
        array = to_array(data, shape, dtype, order)
        return self._describe(
            self.ctx.upload(array, order=parse_order(device_order or order), pitched=pitched)
        )

    @method
    def write(self, data: Array, buffer: int, shape: list[Any], dtype: str, order: str = "C") -> None:
        target, array = self._array_buffer(buffer), to_array(data, shape, dtype, order)
        # Axes of length 1 are ignored, since languages such as Octave give every array at least two axes.
        has_same_axes = [n for n in array.shape if n != 1] == [n for n in target.shape if n != 1]
        target.write(array.reshape(target.shape) if has_same_axes else array)

    @method
    def download(self, buffer: int, order: str = "C") -> Message:
        data_order = parse_order(order)
        return to_message(self._array_buffer(buffer).download(), data_order)

    @method
    def lookup(self, address: int | float) -> dict[str, Any]:
        found = self.ctx.lookup(address)
        if not self._models.holds(found):
            return self._describe(found, self._handles.get(resource_of(found)))
        # All tensors of a model lie in one allocation, so that does not tell them apart.
        if handle := self._models.handle_at(int(address)):
            return self._describe(self._find(handle, rawcuda.Buffer), handle)
        raise AddressError(
            f"{int(address):#x} is in a kept model, but in no tensor that keep_get has returned"
        )

    @method
    def free(self, handle: int) -> None:
        item = self._object(handle)
        del self._objects[handle]
        self._handles.pop(resource_of(item), None)
        item.close()
        self._models.discard(handle, resource_of(item))

    @method
    def set_global(
        self, module: int, name: str, value: Any = None, offset: int | None = None, data: Array | None = None
    ) -> None:
        if value is not None and data is not None:
            raise ArgumentError("set_global takes either a value or data, but got both")
        self._global(module, name).write(
            self._value(value) if data is None else data.tobytes(), offset=offset
        )

    @method
    def get_global(
        self,
        module: int,
        name: str,
        dtype: str | None = None,
        shape: list[Any] | None = None,
        offset: int | None = None,
    ) -> Message:
        value = self._global(module, name).read(
            None if dtype is None else parse_dtype(dtype), shape, offset=offset
        )
        return to_message(np.asarray(value), "C")

    @method
    def point_to(self, module: int, name: str, buffer: int | None, offset: int | None = None) -> None:
        target = None if buffer is None else self._find(buffer, rawcuda.Buffer)
        self._global(module, name).point_to(target, offset=offset)

    @method
    def launch(
        self,
        module: int,
        kernel: str,
        args: list[Any] | None = None,
        grid: int | list[Any] | None = None,
        block: int | list[Any] | None = None,
        elements: int | None = None,
        shared_bytes: int = 0,
        wait: bool = True,
        timeout: int | float | None = None,
    ) -> None:
        values = [self._value(given) for given in args or ()]
        size = {} if elements is None else {"elements": elements}
        kernels: Any = self._find(module, rawcuda.Module).kernels
        self._last_kernel = kernel

        def queue() -> None:
            kernels[kernel].launch(*values, grid=grid, block=block, shared_bytes=shared_bytes, **size)

        if timeout is None:
            queue()
        else:
            self._launch_thread.run(queue, self._deadline)
        if wait:
            self._deadline.wait(self.ctx.stream.synchronize)

    @method
    def synchronize(self, timeout: int | float | None = None) -> None:
        """Wait for the context's work. `call` has turned `timeout` into the deadline."""
        self._deadline.wait(self.ctx.synchronize)

    @method
    def keep_put(self, name: str, buffer: int, replace: bool = False) -> None:
        name, source = checked_name(name), self._find(buffer, rawcuda.Buffer)
        rawcuda.Keeper(self.ctx).put(name, source, replace=replace)

    @method
    def keep_get(self, name: str, read_only: bool = False, tensor: str | None = None) -> dict[str, Any]:
        checked_name(name)
        keeper = rawcuda.Keeper(self.ctx)
        # Getting an offloaded entry brings it back to the device, which a refused request must not do.
        with connected() as connection:
            entry = connection.describe(name)
        _check_tensor(name, tensor, is_model=bool(entry.get("is_mapping")))
        key = entry["generation"], read_only
        attached = self._models.attached(key)
        kept: Any = keeper.get(name, read_only=read_only) if attached is None else attached
        with closed_on_error(kept) if attached is None else nullcontext():
            # Another process may have replaced the entry meanwhile.
            _check_tensor(name, tensor, is_model=not isinstance(kept, rawcuda.Buffer))
            if tensor is None:
                return self._describe(kept)
            view = kept[tensor][...]  # Each handle has its own view, which `free` closes.
            reply = self._describe(view)
        self._models.add(key, kept, reply["buffer"], view)
        return reply

    @method
    def keep_tensors(self, name: str) -> list[str]:
        checked_name(name)
        with closing(Connection(socket_path(None), may_start=True)) as connection:
            _, index = describe_with_index(connection, name)
        if index is None:
            raise _not_a_model(name)
        return list(index.members)

    @method
    def keep_drop(self, name: str) -> None:
        checked_name(name)
        rawcuda.Keeper(self.ctx).drop(name)

    @method
    def keep_names(self) -> list[str]:
        return rawcuda.Keeper(self.ctx).names()

    def _add(self, item: rawcuda.Buffer | rawcuda.Module) -> int:
        handle, self._next_handle = self._next_handle, self._next_handle + 1
        self._objects[handle] = item
        self._handles[resource_of(item)] = handle
        return handle

    def _object(self, handle: object) -> rawcuda.Buffer | rawcuda.Module:
        """Return the buffer or module that a handle names. Raise ClosedError if it is gone."""
        if type(handle) is not int or not 0 < handle < self._next_handle:
            raise ArgumentError(f"{handle!r:.60} is no handle that was given out")
        if handle not in self._objects:
            reason = "went with an earlier server" if handle < self._first_handle else "was freed"
            raise ClosedError(f"handle {handle} {reason}")
        return self._objects[handle]

    def _find(self, handle: object, kind: type[_Object]) -> _Object:
        if not isinstance(item := self._object(handle), kind):
            raise ArgumentError(f"handle {handle} is {item!r}, not a {kind.__name__.lower()}")
        return item

    def _array_buffer(self, handle: int) -> rawcuda.Buffer:
        if resource_of(buffer := self._find(handle, rawcuda.Buffer)).contents:
            raise ArgumentError(f"handle {handle} is a tree, which only kernels and Python can read or write")
        return buffer

    def _global(self, module: int, name: str) -> rawcuda.Global:
        return self._find(module, rawcuda.Module).globals[name]

    def _describe(self, buffer: rawcuda.Buffer, handle: int | None = None) -> dict[str, Any]:
        """Return the reply for a buffer, and give it a new handle if it has none."""
        layout = {"shape": buffer.shape, "dtype": dtype_name(buffer.dtype), "strides": buffer.strides}
        return {"buffer": handle or self._add(buffer), "address": buffer.address, **layout}

    def _value(self, given: Any) -> Any:
        """Convert the JSON form of a kernel argument, or of a global's value, to what rawcuda takes."""
        match given:
            case {"buffer": handle}:
                return self._find(handle, rawcuda.Buffer)
            case {"dtype": str(dtype), "value": int() | float() | list() as value}:
                with error_prefix(f"a value of {dtype}"):
                    return array_of(value, parse_dtype(dtype))[()]
            case {"hex": str(digits), **rest}:
                try:
                    data = bytes.fromhex(digits)
                    array = np.frombuffer(data, parse_data_dtype(rest["dtype"])) if "dtype" in rest else None
                except ValueError as error:
                    raise ArgumentError(f"cannot read the hex value: {error}") from None
                return data if array is None else array[0] if len(array) == 1 else array
            case None | int() | float():
                return given
        raise ArgumentError(
            f'a value is a number, null, or has "buffer", "hex", or "dtype" and "value"; got {given!r:.60}'
        )


def _check_tensor(name: str, tensor: str | None, *, is_model: bool) -> None:
    """Raise ArgumentError unless a tensor is named exactly when the entry is a model."""
    if is_model and tensor is None:
        raise ArgumentError(f"kept entry {name!r} is a model, so name one of its tensors")
    if not is_model and tensor is not None:
        raise _not_a_model(name)


def _not_a_model(name: str) -> ArgumentError:
    return ArgumentError(f"kept entry {name!r} is not a model, so it has no tensors")
