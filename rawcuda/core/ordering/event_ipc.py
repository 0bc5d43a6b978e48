"""Handles that let another process use an event. A handle is JSON, with the driver's bytes inside."""

from __future__ import annotations

import json
import os

from rawcuda import raw
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.events import INTERPROCESS, EventResource
from rawcuda.errors import ArgumentError, CudaError, reworded
from rawcuda.text import describe

FORMAT = 1

_PROCESS_TOKEN = os.urandom(8).hex()  # Process ids alone repeat from one container to the next.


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
    description = {"format": FORMAT, "event": bytes(handle).hex(), "owner": [_PROCESS_TOKEN, os.getpid()]}
    return json.dumps(description).encode()


def open_handle(context: Resource, data: bytes) -> EventResource:
    try:
        given = json.loads(data)
        if given["format"] != FORMAT:
            raise ValueError(f"it is in format {given['format']}, and this rawcuda reads {FORMAT}")
        handle = raw.CUipcEventHandle.from_buffer_copy(bytes.fromhex(given["event"]))
        token, process = given["owner"]
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        problem = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"{describe(data)} is not what event.ipc_handle() gives: {problem}") from None
    if (token, process) == (_PROCESS_TOKEN, os.getpid()):
        raise ArgumentError(
            "an IPC handle cannot be opened in the process that made it; use the event itself"
        )
    with context.activated() as cu:
        try:
            cu.cuIpcOpenEventHandle(opened := raw.CUevent(), handle)
        except CudaError as error:
            message = f"{error}. An event can be opened only while its creator, process {process}, keeps it"
            raise reworded(error, message) from None
        event = OpenedEvent(context, INTERPROCESS, opened.value or 0)
    event.ipc_handle = json.dumps(given).encode()
    return event
