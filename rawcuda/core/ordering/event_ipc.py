"""Handles that let another process use an event. A handle is JSON, with the driver's bytes inside."""

from __future__ import annotations

import json

from rawcuda import raw
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.events import INTERPROCESS, EventResource
from rawcuda.core.types import ipc_format
from rawcuda.errors import ArgumentError, CudaError, reworded


class OpenedEvent(EventResource):
    """An event that another process created."""

    __slots__ = ()
    ipc_handle: bytes


def make_handle(event: EventResource) -> bytes:
    if event.flags != INTERPROCESS:
        raise ArgumentError("only an event from ctx.create_event(interprocess=True) has an IPC handle")
    with event.activated() as cu:
        if isinstance(event, OpenedEvent):
            return event.ipc_handle
        cu.cuIpcGetEventHandle(handle := raw.CUipcEventHandle(), event.handle)
    return ipc_format.encode("event", handle)


def open_handle(context: Resource, data: bytes) -> EventResource:
    with ipc_format.decoding(data, "event", "event", raw.CUipcEventHandle) as (handle, process, fields):
        encoded = json.dumps(fields).encode()
    with context.activated() as cu:
        try:
            cu.cuIpcOpenEventHandle(opened := raw.CUevent(), handle)
        except CudaError as error:
            message = f"{error}. An event can be opened only while its creator, process {process}, keeps it"
            raise reworded(error, message) from None
        event = OpenedEvent(context, INTERPROCESS, opened.value or 0)
    event.ipc_handle = encoded
    return event
