"""The base classes of the public objects that stand for something in the driver."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, NoReturn, Self, TypeVar

from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.lease import Lease
from rawcuda.core.lifetime.resource import Resource
from rawcuda.errors import ArgumentError

_Resource = TypeVar("_Resource", bound=Resource, covariant=True)


class ProcessBound:
    """An object whose handle means nothing in another process, so it cannot be pickled or copied."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        self.__copy__()

    def __copy__(self, *_memo: object) -> NoReturn:
        raise ArgumentError(f"{self!r} stands for a driver object, so it cannot be pickled or copied")

    __deepcopy__ = __copy__


class Closeable(ProcessBound, Generic[_Resource]):
    """A public object that owns a `Resource`. It has `close()`, and works in a `with` statement."""

    __slots__ = ("__weakref__", "_resource")
    _resource: _Resource

    @property
    def closed(self) -> bool:
        """Whether this object was closed, either directly or with the object that it was made through."""
        return bool(self._closed_reason)

    def close(self) -> None:
        """Release this object once the work that may use it has finished. Closing again does nothing."""
        if self._close():
            waits = self._resource.close_waits
            collect(self._resource.state, wait=waits, frees=waits)

    def __enter__(self) -> Self:
        self._acquire_lease()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_details: object) -> None:
        if error_type is None:
            self.close()
        elif self._close():
            # This does not wait. The error may be a timeout or Ctrl-C over a kernel that will never end.
            collect(self._resource.state)

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}{type(self).__name__} {self._summary()}>"

    @property
    def _closed_reason(self) -> str:
        return self._resource.closed_reason

    def _acquire_lease(self) -> Lease:
        return self._resource.acquire_lease()

    def _close(self) -> bool:
        """Mark this object closed. Return whether the release queue should then be run."""
        return self._resource.close()

    def _summary(self) -> str:
        raise NotImplementedError


@contextmanager
def closed_on_error(closeable: Closeable[Resource]) -> Iterator[None]:
    """Close a new object if the block raises, so that a failed constructor leaves nothing behind."""
    try:
        yield
    except BaseException as error:
        closeable.__exit__(type(error))
        raise
