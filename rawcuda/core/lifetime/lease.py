"""Leases, whose reference counts decide when driver objects are released.

Everything that needs a driver object holds its lease: the `Resource` that stands for the object, every call
that is using it, and the releases of its children. Closing drops only the resource's own reference. When the
last reference goes, a weak reference appends the `Release` to a queue, and a later call runs it (see
`deferred_release`). So a close never frees memory under another thread's call, and no Python code runs in a
finalizer.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable


class Keepalive:
    """What a launch holds to keep a resource, and everything that the resource points to, alive."""

    __slots__ = ()


class Lease(Keepalive):
    """Keeps one driver object alive. It is also the keepalive of a resource that points to nothing."""

    __slots__ = ("__weakref__", "parent")
    parent: Lease  # A pooled block and a reservation's mapping set this, to hold what they lie in.


class PointerKeepalive(Keepalive):
    """The keepalive of a resource that points to others: its own lease, and their keepalives by `id`."""

    __slots__ = ("lease", "targets")

    def __init__(self, lease: Lease, targets: dict[int, Keepalive | None]) -> None:
        self.lease, self.targets = lease, targets


class ReleaseOrder(enum.Enum):
    """What a release has to come after."""

    # The driver allows the release while work is queued, as it does for an event.
    AT_ONCE = enum.auto()
    # The memory is someone else's. Its owner is held until rawcuda's work is done, with no wait.
    IN_BACKGROUND = enum.auto()
    # The release comes after all work in the context, including that of other libraries.
    AFTER_ALL_WORK = enum.auto()
    # The release is a cuMemFree or a cuMemFreeHost, which waits for all work in the context by itself.
    AS_WAITING_FREE = enum.auto()

    @property
    def waits(self) -> bool:
        return self in (ReleaseOrder.AFTER_ALL_WORK, ReleaseOrder.AS_WAITING_FREE)


class Release(weakref.ref[Lease]):
    """What to do once a lease is gone."""

    __slots__ = ("action", "label", "nbytes", "needs", "order")
    action: Callable[[], None] | None  # This is None once the action has started, or was taken over.
    label: str
    nbytes: int
    needs: object  # This stays alive until the action has run.
    order: ReleaseOrder
