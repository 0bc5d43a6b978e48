"""Who keeps what alive, and what closing means.

Whatever needs a driver object to exist holds its *lease*: the `Resource` that stands for it, every
call in progress on it, and its children's releases. Closing only drops the resource's own reference.
When the last one goes, a weak reference queues the `Release`, and a later ordinary call runs it
(see `collector`). So a close cannot free memory under another thread's call, and no Python code runs
in a finalizer.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NoReturn, Self, TypeVar

from rawcuda.core.collector import collect
from rawcuda.core.state import Activation, ContextState, invalidate_all
from rawcuda.errors import ArgumentError, ClosedError


class Lease:
    __slots__ = ("__weakref__", "needs")
    needs: object


class Release(weakref.ref[Lease]):
    """What to do once a lease is gone."""

    __slots__ = ("action", "block", "label", "nbytes", "needs", "waits")
    action: Callable[[], None] | None
    block: int  # the address, if it frees plain memory that could as well be used again
    label: str
    nbytes: int
    needs: object  # stays alive until the action has run
    waits: bool  # whether queued work may still be using the thing


class Resource:
    """A driver object, as the library sees it. `label` names it in messages."""

    noun = "owner"
    _release: Release

    def __init__(
        self,
        parent: Resource | ContextState,
        label: str,
        action: Callable[[], None] | None = None,
        *,
        needs: object = None,
        waits: bool = True,
        nbytes: int = 0,
    ) -> None:
        """The caller holds the parent's lease."""
        self.state: ContextState = parent.state
        self.parent = parent
        self.label = label
        self.children: set[weakref.ref[Resource]] = set()
        self.fate = ""  # once closed, the rest of a sentence that begins with the label
        self.lease: Lease | None = Lease()
        self.made_at = self.state.locate and self.state.locate()

        # No call may come among the release's assignments, since Ctrl-C can land at one.
        needs = needs, parent._release() if isinstance(parent, Resource) else None
        self._release = release = Release(self.lease, self.state.garbage.append)
        release.action, release.label, release.nbytes, release.waits = action, label, nbytes, waits
        release.block, release.needs = 0, needs
        self.state.unreleased[id(release)] = release
        self.close_with(parent)

    @property
    def context(self) -> Resource:
        """The hold on the context through which this was made."""
        return self.parent.context if isinstance(self.parent, Resource) else self

    def close_with(self, elder: Resource | ContextState) -> None:
        elder.children.add(weakref.ref(self, elder.children.discard))
        if elder.fate:  # another thread closed it meanwhile
            self.invalidate(elder.fate)

    def hold(self) -> Lease:
        lease = self.lease
        if lease is None:
            raise ClosedError(f"{self.label} {self.fate}")
        return lease

    def ticket_or_refusal(self) -> object:
        """What keeps it, and all that it points to, alive through a launch."""
        return self.hold()

    def use(self, *others: Resource) -> Activation:
        """A scope in which this and the others stay alive, and the context is current."""
        return self.state.active(self, *others)

    def invalidate(self, fate: str = "") -> None:
        """Close this and all that was made through it, but release nothing yet."""
        if self.fate:
            return
        self.fate = fate or "was closed"
        if self.state.locate:
            self.fate += f" at {self.state.locate()} (and made at {self.made_at})"
        self.lease = None
        invalidate_all(self.children, fate or f"was closed with its {self.noun}")


_Resource = TypeVar("_Resource", bound=Resource, covariant=True)


class ProcessBound:
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        self.__copy__()

    def __copy__(self, *_memo: object) -> NoReturn:
        raise ArgumentError(f"{self!r} stands for a driver object, so it cannot be pickled or copied")

    __deepcopy__ = __copy__


class Owner(ProcessBound, Generic[_Resource]):
    """The base of the public objects that own something."""

    __slots__ = ("__weakref__", "_resource")
    _resource: _Resource

    @property
    def closed(self) -> bool:
        """Whether it was closed, by itself or with what it was made through."""
        return bool(self._fate)

    def close(self) -> None:
        """Release this, once the context's queued work has finished. Closing again does nothing."""
        self._invalidate()
        collect(self._resource.state, wait=True)

    def __enter__(self) -> Self:
        self._hold()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_details: object) -> None:
        self._invalidate()
        # The error may be a timeout or Ctrl-C over a kernel that will never end.
        collect(self._resource.state, wait=error_type is None)

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}{type(self).__name__} {self._summary()}>"

    @property
    def _fate(self) -> str:
        return self._resource.fate

    def _hold(self) -> Lease:
        return self._resource.hold()

    def _invalidate(self) -> None:
        self._resource.invalidate()

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """For the rest of a constructor, so that a failed one leaves nothing behind."""
        try:
            yield
        except BaseException as error:
            self.__exit__(type(error))
            raise

    def _summary(self) -> str:
        raise NotImplementedError
