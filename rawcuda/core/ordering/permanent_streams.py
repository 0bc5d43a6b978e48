"""Other libraries' streams that are never destroyed, such as PyTorch's.

rawcuda can poll such a stream at any time, so a launch on it needs no event.
"""

from __future__ import annotations

from collections.abc import Iterable

from rawcuda import raw
from rawcuda.core.adapters import ADAPTERS, Adapter
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.streams import OwnStream, StreamLike, StreamTarget, checked_handle


class PermanentStream(StreamTarget):
    """A stream that its library keeps until the process ends."""

    keepalive = True

    def __init__(self, handle: int, owner: object) -> None:
        self.handle, self.owner = handle, owner


class PermanentStreams:
    """The permanent streams that one context has seen. Get it with `state.part(PermanentStreams)`."""

    def __init__(self, state: ContextState) -> None:
        self._ordinal = state.device.ordinal
        self._known: dict[int, PermanentStream] = {}

    def find(self, user: Resource, stream: StreamLike) -> PermanentStream | None:
        """Return the target for a `stream=` argument, or None if that is not a permanent stream.

        Raises ArgumentError for a stream of another context.
        """
        for adapter in ADAPTERS:
            if adapter.is_bound_by(type(stream)) and (handle := adapter.permanent_handle(stream)) is not None:
                if (known := self._known.get(handle)) is None:
                    known = self._known[handle] = PermanentStream(checked_handle(user, stream), stream)
                return known
        return None

    def lend(self, library: Adapter, arguments: Iterable[object], target: StreamTarget) -> bool:
        """Have a library itself keep its arrays' memory for a launch. Return False if the launch needs more.

        That works if the stream lives on, and already comes after the library's current stream.
        """
        current = library.current_stream(self._ordinal) or raw.CU_STREAM_LEGACY
        if type(target) is PermanentStream and target.handle == current:
            stream = None if current == raw.CU_STREAM_LEGACY else target.owner
        elif type(target) is OwnStream and current == raw.CU_STREAM_LEGACY:
            stream = None
        else:
            return False
        for argument in arguments:
            if type(argument) in library.array_types and not library.record_use(
                argument, self._ordinal, stream
            ):
                return False
        return True
