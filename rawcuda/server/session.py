"""The server's methods. Their annotations are what requests are checked against."""

from __future__ import annotations

import ast
import contextlib
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import rawcuda
from rawcuda.core.layout import Layout, Order
from rawcuda.core.values import Array, array_of, blame, dtype_from_text, dtype_to_text
from rawcuda.errors import ArgumentError, ClosedError, counted
from rawcuda.keeper.entry import checked_name
from rawcuda.nvrtc import image_at
from rawcuda.server.framing import Message
from rawcuda.server.timeouts import Deadline, LaunchThread

VERSION = 1
METHODS: dict[str, Callable[..., Any]] = {}

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Owner = TypeVar("_Owner", rawcuda.Buffer, rawcuda.Module)
_MOST_HANDLE = 2**31 - 1


def method(function: _Method) -> _Method:
    METHODS[function.__name__] = function
    return function


class Session:
    def __init__(self, open_context: Callable[[], rawcuda.Context]) -> None:
        self._open_context = open_context
        self._owners: dict[int, rawcuda.Buffer | rawcuda.Module] = {}
        self._handles: dict[object, int] = {}  # This finds a buffer's handle by its allocation.
        self._first_handle = self._next_handle = 1
        self._launch_thread = LaunchThread()
        self._deadline = Deadline(None)  # It belongs to the request in progress.

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Run a method, once any earlier launch has been queued, so that requests stay in order."""
        self._deadline = Deadline(arguments.get("timeout"))
        if name != "hello":
            self._launch_thread.finish(self._deadline, "This request was not carried out")
        return METHODS[name](self, **arguments)

    @cached_property
    def ctx(self) -> rawcuda.Context:
        """Made on first use, so that the client is told if there can be none."""
        return self._open_context()

    @property
    def is_ruined(self) -> bool:
        """Whether a kernel has faulted, after which only a new server can work."""
        return "ctx" in vars(self) and bool(self.ctx.device._cu._failures.first_fault)

    @method
    def hello(self, version: int = VERSION, first_handle: int = 1) -> dict[str, Any]:
        if version != VERSION:
            raise ArgumentError(f"this server speaks version {VERSION} of the protocol, not {version}")
        if first_handle > _MOST_HANDLE:
            raise ArgumentError(f"first_handle is at most {_MOST_HANDLE}")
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
        source = data.tobytes() if data is not None else image_at(_path(path or ""), self.ctx.device)
        return {"module": self._add(self.ctx.load(source))}

    @method
    def alloc(self, shape: list[Any], dtype: str, order: str = "C", pitched: bool = False) -> dict[str, Any]:
        buffer = self.ctx.alloc(shape, _dtype(dtype), order=_order(order), pitched=pitched)
        buffer.fill(np.zeros((), buffer.dtype))
        return self._described(buffer)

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
        array = _array(data, shape, dtype, order)
        return self._described(self.ctx.upload(array, order=_order(device_order or order), pitched=pitched))

    @method
    def write(self, data: Array, buffer: int, shape: list[Any], dtype: str, order: str = "C") -> None:
        target, array = self._plain(buffer), _array(data, shape, dtype, order)
        # Some languages have no arrays of one axis.
        is_alike = [n for n in array.shape if n != 1] == [n for n in target.shape if n != 1]
        target.write(array.reshape(target.shape) if is_alike else array)

    @method
    def download(self, buffer: int, order: str = "C") -> Message:
        return _with_data(order=_order(order), array=self._plain(buffer).download())

    @method
    def lookup(self, address: int | float) -> dict[str, Any]:
        found = self.ctx.lookup(address)
        return self._described(found, self._handles.get(found._resource))

    @method
    def free(self, handle: int) -> None:
        owner = self._owner(handle)
        del self._owners[handle]
        self._handles.pop(owner._resource, None)
        owner.close()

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
            None if dtype is None else _dtype(dtype), shape, offset=offset
        )
        return _with_data(np.asarray(value), "C")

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
        values, size = [*map(self._value, args or ())], {} if elements is None else {"elements": elements}
        kernels: Any = self._find(module, rawcuda.Module).kernels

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
        self._deadline.wait(self.ctx.synchronize)

    @method
    def keep_put(self, name: str, buffer: int, replace: bool = False) -> None:
        name, source = checked_name(name), self._find(buffer, rawcuda.Buffer)
        rawcuda.Keeper(self.ctx).put(name, source, replace=replace)

    @method
    def keep_get(self, name: str, read_only: bool = False) -> dict[str, Any]:
        checked_name(name)
        return self._described(rawcuda.Keeper(self.ctx).get(name, read_only=read_only))

    @method
    def keep_drop(self, name: str) -> None:
        checked_name(name)
        rawcuda.Keeper(self.ctx).drop(name)

    @method
    def keep_names(self) -> list[str]:
        return rawcuda.Keeper(self.ctx).names()

    def _add(self, owner: rawcuda.Buffer | rawcuda.Module) -> int:
        handle, self._next_handle = self._next_handle, self._next_handle + 1
        self._owners[handle] = owner
        self._handles[owner._resource] = handle
        return handle

    def _owner(self, handle: object) -> rawcuda.Buffer | rawcuda.Module:
        if type(handle) is not int or not 0 < handle < self._next_handle:
            raise ArgumentError(f"{handle!r:.60} is no handle that was given out")
        if handle not in self._owners:
            fate = "went with an earlier server" if handle < self._first_handle else "was freed"
            raise ClosedError(f"handle {handle} {fate}")
        return self._owners[handle]

    def _find(self, handle: object, kind: type[_Owner]) -> _Owner:
        if not isinstance(owner := self._owner(handle), kind):
            raise ArgumentError(f"handle {handle} is {owner!r}, not a {kind.__name__.lower()}")
        return owner

    def _plain(self, handle: int) -> rawcuda.Buffer:
        if (buffer := self._find(handle, rawcuda.Buffer))._resource.contents:
            raise ArgumentError(f"handle {handle} is a tree, which only kernels and Python can read or write")
        return buffer

    def _global(self, module: int, name: str) -> rawcuda.Global:
        return self._find(module, rawcuda.Module).globals[name]

    def _described(self, buffer: rawcuda.Buffer, handle: int | None = None) -> dict[str, Any]:
        layout = {"shape": buffer.shape, "dtype": _dtype_name(buffer.dtype), "strides": buffer.strides}
        return {"buffer": handle or self._add(buffer), "address": buffer.address, **layout}

    def _value(self, given: Any) -> Any:
        match given:
            case {"buffer": handle}:
                return self._find(handle, rawcuda.Buffer)
            case {"dtype": str(dtype), "value": int() | float() | list() as value}:
                with blame(f"a value of {dtype}"):
                    return array_of(value, _dtype(dtype))[()]
            case {"hex": str(digits), **rest}:
                try:
                    data = bytes.fromhex(digits)
                    array = np.frombuffer(data, _dtype_as_sent(rest["dtype"])) if "dtype" in rest else None
                except ValueError as error:
                    raise ArgumentError(f"cannot read the hex value: {error}") from None
                return data if array is None else array[0] if len(array) == 1 else array
            case None | int() | float():
                return given
        raise ArgumentError(
            f'a value is a number, null, or has "buffer", "hex", or "dtype" and "value"; got {given!r:.60}'
        )


def _dtype(text: object) -> np.dtype[Any]:
    try:
        return dtype_from_text(text)  # type: ignore[arg-type]
    except Exception as error:  # NumPy and the parser of records raise many kinds
        raise ArgumentError(f"{text!r:.60} is no dtype for a device: {error}") from None


def _dtype_as_sent(text: Any) -> np.dtype[Any]:
    """Return the dtype of bytes on the pipe. Unlike a device's, it keeps a byte order such as `>f4`."""
    _dtype(text)
    described: Any = ast.literal_eval(text) if text.startswith("[") else text
    return np.lib.format.descr_to_dtype(described)


def _path(text: str) -> Path:
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(text):
            return Path(text)
    raise ArgumentError(f"the path {text!r:.60} has a character that no file name can have")


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.kind in "biufc" else dtype_to_text(dtype)


def _order(text: str) -> Any:
    if text not in ("C", "F"):
        raise ArgumentError(f'order is "C" or "F", got {text!r:.60}')
    return text


def _array(data: Array, shape: list[Any], dtype: str, order: str) -> Array:
    layout = Layout.packed(shape, _dtype(dtype), _order(order))
    if layout.nbytes != data.nbytes:
        raise ArgumentError(f"{layout} is {counted(layout.nbytes, 'byte')}, but the data has {data.nbytes:,}")
    return np.ndarray(layout.shape, _dtype_as_sent(dtype).base, data, order=layout.order)


def _with_data(array: Array, order: Order) -> Message:
    data = array.ravel(order).view(np.uint8)
    return Message({"shape": array.shape, "dtype": _dtype_name(array.dtype)}, data)
