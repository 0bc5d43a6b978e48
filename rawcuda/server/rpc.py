"""JSON-RPC 2.0: validates requests, notifications and batches, calls methods, and builds the replies."""

from __future__ import annotations

import inspect
import json
import math
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import rawcuda
from rawcuda.server.framing import INVALID_REQUEST, Message, ProtocolError
from rawcuda.server.session import METHODS, Session

METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR, FAILED = -32601, -32602, -32603, -32000

_MAX_BATCH_LENGTH = 1000
_MAX_DEPTH = 100  # An array has at most 64 axes.


# A guard calls the function that it is given, and may interrupt it with KeyboardInterrupt.
Guard: TypeAlias = Callable[[Callable[[], Any]], Any]


class _Signature(NamedTuple):
    """What a method accepts and returns, as read from its annotations."""

    type_names: dict[str, list[str]]  # This has the names of the types that each parameter takes.
    required: set[str]
    returns_data: bool

    @classmethod
    def of(cls, method: Callable[..., Any]) -> _Signature:
        signature = inspect.signature(method)
        _, *parameters = signature.parameters.values()
        type_names = {
            p.name: p.annotation.replace("[Any]", "").replace("None", "NoneType").split(" | ")
            for p in parameters
        }
        required = {p.name for p in parameters if p.default is p.empty}
        return cls(type_names, required, signature.return_annotation == "Message")


_SIGNATURES = {name: _Signature.of(method) for name, method in METHODS.items()}


def answer(session: Session, message: Message, guard: Guard) -> Message | None:
    """Carry out a request or a batch and return the reply, or None if it had only notifications."""
    batch = message.content
    if not isinstance(batch, list):
        return _answer_one(session, message, guard)
    if not 0 < len(batch) <= _MAX_BATCH_LENGTH or message.data is not None:
        return error_reply(
            ProtocolError(INVALID_REQUEST, f"a batch has 1 to {_MAX_BATCH_LENGTH:,} requests, and no data")
        )
    replies = (_answer_one(session, Message(request), guard, may_return_data=False) for request in batch)
    contents = [reply.content for reply in replies if reply]
    return Message(contents) if contents else None


def error_reply(error: BaseException, request_id: object = None, *, is_fatal: bool = False) -> Message:
    """Return the reply that reports an error. An unexpected one also prints its traceback."""
    code, text = getattr(error, "code", None), str(error)
    details: dict[str, Any] = {"type": type(error).__name__, "fatal": is_fatal}
    if isinstance(error, rawcuda.CudaError):
        details["status"] = error.name
    if isinstance(error, KeyboardInterrupt):
        code, text = FAILED, "interrupted; work that was queued goes on"
    elif isinstance(error, rawcuda.Error | OSError | MemoryError):
        code = INVALID_PARAMS if isinstance(error, rawcuda.ArgumentError) else FAILED
    elif not isinstance(error, ProtocolError):
        traceback.print_exception(error)
        code, text = INTERNAL_ERROR, f"internal error in rawcuda: {error!r}"
    return Message(
        {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": text, "data": details}}
    )


def _answer_one(
    session: Session, message: Message, guard: Guard, may_return_data: bool = True
) -> Message | None:
    request = message.content if isinstance(message.content, dict) else {}
    request_id, name, given = request.get("id"), request.get("method"), request.get("params", {})
    has_valid_id = (
        request_id is None
        or type(request_id) in (int, str)
        or (type(request_id) is float and math.isfinite(request_id))
    )
    if not (has_valid_id and request.get("jsonrpc") == "2.0" and isinstance(name, str)):
        problem = (
            'a request is an object with "jsonrpc": "2.0", a "method", and a number or string as its "id"'
        )
        return error_reply(ProtocolError(INVALID_REQUEST, problem), request_id if has_valid_id else None)
    if not isinstance(given, dict | list):
        problem = f'"params" must be an object or be left out, got {json.dumps(given):.60}'
        return error_reply(ProtocolError(INVALID_REQUEST, problem), request_id)
    try:
        arguments = _checked_arguments(name, given, message, may_return_data)
        result = guard(lambda: session.call(name, arguments))
    except (Exception, KeyboardInterrupt) as error:
        if "id" not in request:
            traceback.print_exception(error, limit=0)  # A notification gets no reply, so we print its error.
        reply = error_reply(error, request_id, is_fatal=session.has_faulted)
    else:
        content, data = result if isinstance(result, Message) else (result, None)
        reply = Message({"jsonrpc": "2.0", "id": request_id, "result": content}, data)
    return reply if "id" in request else None


def _checked_arguments(name: str, given: object, message: Message, may_return_data: bool) -> dict[str, Any]:
    """Return the method's keyword arguments. Raise ProtocolError if they do not fit its signature."""
    if name not in METHODS:
        raise ProtocolError(
            METHOD_NOT_FOUND, f"there is no method {name!r:.60}; there are {', '.join(METHODS)}"
        )
    type_names, required, returns_data = _SIGNATURES[name]
    if returns_data and not may_return_data:
        raise ProtocolError(INVALID_REQUEST, f"{name} replies with data, so it cannot be in a batch")
    if given == []:
        given = {}
    if not isinstance(given, dict) or "data" in given:
        raise ProtocolError(
            INVALID_PARAMS,
            "params is an object with a key for each parameter, and binary data goes after the line",
        )
    arguments = given if message.data is None else given | {"data": message.data}
    if unknown := arguments.keys() - type_names.keys():
        raise ProtocolError(
            INVALID_PARAMS,
            f"{name} takes no {unknown.pop()!r:.60}; it takes {', '.join(type_names) or 'nothing'}",
        )
    if missing := required - arguments.keys():
        raise ProtocolError(INVALID_PARAMS, f"{name} needs {', '.join(sorted(missing))}")
    if _is_too_deep(given):
        raise ProtocolError(INVALID_PARAMS, f"params is nested more than {_MAX_DEPTH} levels deep")
    for key, value in given.items():
        if type_names[key] != ["Any"] and type(value).__name__ not in type_names[key]:
            wanted = " or ".join(type_names[key]).replace("NoneType", "null")
            raise ProtocolError(INVALID_PARAMS, f"{name}: {key} takes {wanted}, got {value!r:.60}")
    return arguments


def _is_too_deep(params: dict[str, Any]) -> bool:
    """Return whether converting or printing these parameters could exhaust Python's stack."""
    level: list[Any] = [params]
    for _ in range(_MAX_DEPTH):
        members = (each.values() if type(each) is dict else each for each in level)
        if not (level := [item for items in members for item in items if type(item) in (list, dict)]):
            return False
    return True
