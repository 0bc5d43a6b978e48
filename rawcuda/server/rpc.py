"""JSON-RPC 2.0: requests, notifications and batches, and errors as replies."""

from __future__ import annotations

import inspect
import json
import math
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import rawcuda
from rawcuda.server.framing import INVALID_REQUEST, Message, ProtocolError
from rawcuda.server.session import METHODS, Session

METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR, FAILED = -32601, -32602, -32603, -32000

_MOST_IN_A_BATCH = 1000
_MAX_DEPTH = 100  # An array has at most 64 axes.


class _Rules(NamedTuple):
    kinds: dict[str, list[str]]  # the names of the types that each parameter takes
    required: set[str]
    gives_data: bool

    @classmethod
    def of(cls, method: Callable[..., Any]) -> _Rules:
        signature = inspect.signature(method)
        _, *parameters = signature.parameters.values()
        kinds = {
            p.name: p.annotation.replace("[Any]", "").replace("None", "NoneType").split(" | ")
            for p in parameters
        }
        required = {p.name for p in parameters if p.default is p.empty}
        return cls(kinds, required, signature.return_annotation == "Message")


_RULES = {name: _Rules.of(method) for name, method in METHODS.items()}


def answer(session: Session, message: Message, guard: Callable[[Callable[[], Any]], Any]) -> Message | None:
    """`guard` runs each method, and may end it with KeyboardInterrupt."""
    batch = message.content
    if not isinstance(batch, list):
        return _answer_one(session, message, guard)
    if not 0 < len(batch) <= _MOST_IN_A_BATCH or message.data is not None:
        return refusal(
            ProtocolError(INVALID_REQUEST, f"a batch has 1 to {_MOST_IN_A_BATCH:,} requests, and no data")
        )
    replies = (_answer_one(session, Message(request), guard, may_give_data=False) for request in batch)
    contents = [reply.content for reply in replies if reply]
    return Message(contents) if contents else None


def refusal(error: BaseException, number: object = None, *, is_fatal: bool = False) -> Message:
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
        code, text = INTERNAL_ERROR, f"a fault in rawcuda itself: {error!r}"
    return Message(
        {"jsonrpc": "2.0", "id": number, "error": {"code": code, "message": text, "data": details}}
    )


def _answer_one(
    session: Session, message: Message, guard: Callable[[Callable[[], Any]], Any], may_give_data: bool = True
) -> Message | None:
    request = message.content if isinstance(message.content, dict) else {}
    number, name, given = request.get("id"), request.get("method"), request.get("params", {})
    has_valid_id = (
        number is None or type(number) in (int, str) or (type(number) is float and math.isfinite(number))
    )
    if not (has_valid_id and request.get("jsonrpc") == "2.0" and isinstance(name, str)):
        problem = (
            'a request is an object with "jsonrpc": "2.0", a "method", and a number or string as its "id"'
        )
        return refusal(ProtocolError(INVALID_REQUEST, problem), number if has_valid_id else None)
    if not isinstance(given, dict | list):
        problem = f'"params" must be an object or be left out, got {json.dumps(given):.60}'
        return refusal(ProtocolError(INVALID_REQUEST, problem), number)
    try:
        arguments = _arguments(name, given, message, may_give_data)
        result = guard(lambda: session.call(name, arguments))
    except (Exception, KeyboardInterrupt) as error:
        if "id" not in request:
            traceback.print_exception(error, limit=0)  # a notification's sender cannot be told
        reply = refusal(error, number, is_fatal=session.is_ruined)
    else:
        content, data = result if isinstance(result, Message) else (result, None)
        reply = Message({"jsonrpc": "2.0", "id": number, "result": content}, data)
    return reply if "id" in request else None


def _arguments(name: str, given: object, message: Message, may_give_data: bool) -> dict[str, Any]:
    if name not in METHODS:
        raise ProtocolError(
            METHOD_NOT_FOUND, f"there is no method {name!r:.60}; there are {', '.join(METHODS)}"
        )
    kinds, required, gives_data = _RULES[name]
    if gives_data and not may_give_data:
        raise ProtocolError(INVALID_REQUEST, f"{name} replies with data, so it cannot be in a batch")
    if given == []:
        given = {}
    if not isinstance(given, dict) or "data" in given:
        raise ProtocolError(
            INVALID_PARAMS, "params is an object, by name; data follows the line, and is not in it"
        )
    arguments = given if message.data is None else given | {"data": message.data}
    if unknown := arguments.keys() - kinds.keys():
        raise ProtocolError(
            INVALID_PARAMS, f"{name} takes no {unknown.pop()!r:.60}; it takes {', '.join(kinds) or 'nothing'}"
        )
    if missing := required - arguments.keys():
        raise ProtocolError(INVALID_PARAMS, f"{name} needs {', '.join(sorted(missing))}")
    if _is_too_deep(given):
        raise ProtocolError(INVALID_PARAMS, f"params is nested more than {_MAX_DEPTH} levels deep")
    for key, value in given.items():
        if kinds[key] != ["Any"] and type(value).__name__ not in kinds[key]:
            wanted = " or ".join(kinds[key]).replace("NoneType", "null")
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
