"""Resources: driver objects as the library sees them, and the pointers between them.

A resource can be the *child* of another, and is then closed with it. It can also be the *target* of a
*referrer*, such as a tree or a module that stores its address, and is then kept alive by it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any

from rawcuda.core.lifetime.context_state import Activation, ContextState, alive
from rawcuda.core.lifetime.lease import Keepalive, Lease, PointerKeepalive, Release, ReleaseOrder
from rawcuda.errors import ClosedError

# This is held while links between resources change. Closing never takes it, because close() must not block.
_links_lock = threading.RLock()
_NO_LINKS: Any = frozenset()
_NO_TARGETS: Any = MappingProxyType({})


class Resource:
    """A driver object and its lease.

    `label` names it in messages, and `noun` says what it is to its children.

    A launch holds `keepalive`, which keeps the resource and all its targets alive. That is None while the
    resource or any direct or indirect target is closed, so a launch needs only one test.
    """

    # The accelerator reads `keepalive` straight from its slot.
    __slots__ = ("__dict__", "__weakref__", "keepalive", "lease", "parent", "state")

    _release: Release
    noun = "owner"
    closed_reason = ""  # Once it is closed, this is the rest of a sentence that begins with the label.
    made_at: object = None
    close_waits = False  # This says whether close() waits for the device.
    # Most resources have no links, so these start as shared empty collections.
    children: set[weakref.ref[Resource]] = _NO_LINKS
    referrers: set[weakref.ref[Resource]] = _NO_LINKS
    targets: dict[Resource, int] = _NO_TARGETS  # This counts the pointers to each target.

    def __init__(
        self,
        parent: Resource | ContextState,
        label: str,
        action: Callable[[], None] | None = None,
        *,
        order: ReleaseOrder = ReleaseOrder.AFTER_ALL_WORK,
        needs: object = None,
        nbytes: int = 0,
    ) -> None:
        """`action` releases the driver object, and `needs` stays alive until then.

        The caller must hold the parent's lease.
        """
        self.state: ContextState = parent if isinstance(parent, ContextState) else parent.state
        self.parent, self._label, state = parent, label, self.state
        self.lease: Lease | None = Lease()
        self.keepalive: Keepalive | None = self.lease
        self.close_waits |= order.waits
        if locate := state.capabilities.caller_location:
            self.made_at = locate()

        needs = needs, parent._release() if isinstance(parent, Resource) else None
        # CPython can raise KeyboardInterrupt at a function call, but not between plain assignments. Every
        # field of the Release is set without a call, so that the collector never sees a half-built one.
        self._release = release = Release(self.lease, state.garbage.append)
        release.action, release.label, release.nbytes = action, label, nbytes
        release.order, release.needs = order, needs
        state.unreleased[id(release)] = release
        self.close_with(parent)

    @property
    def label(self) -> str:
        return self._label

    @property
    def context(self) -> Resource:
        """The resource of the `Context` object through which this was made."""
        resource = self
        while isinstance(resource.parent, Resource):
            resource = resource.parent
        return resource

    def acquire_lease(self) -> Lease:
        """Return the lease, which keeps the driver object alive. Raises ClosedError if this is closed."""
        if (lease := self.lease) is None:
            raise ClosedError(f"{self.label} {self.closed_reason}")
        return lease

    def activated(self, *others: Resource) -> Activation:
        """Return a scope in which the context is current, and this resource and the others stay alive."""
        return self.state.activated(self, *others)

    def close_with(self, elder: Resource | ContextState) -> None:
        """Have this resource closed when `elder` is."""
        if elder.children is _NO_LINKS:
            vars(elder).setdefault("children", set())
        elder.children.add(weakref.ref(self, elder.children.discard))
        if elder.closed_reason:  # Another thread has closed it meanwhile.
            self.invalidate(elder.closed_reason)

    def invalidate(self, reason: str = "") -> None:
        """Close this resource and everything that was made through it. Nothing is released yet."""
        unclosed = [(self, reason)]
        while unclosed:
            resource, reason = unclosed.pop()
            # After Ctrl-C in an earlier call, a resource can have a reason and still have its lease.
            if resource.lease is not None:
                resource._mark_closed(reason or "was closed")
                reason = reason or f"was closed with its {resource.noun}"
                unclosed += ((child, reason) for child in resource.dependents())

    def close(self) -> bool:
        """Close this resource at the user's request. Return whether the release queue should then be run."""
        self.invalidate()
        return True

    def dependents(self) -> Iterable[Resource]:
        """Return the resources that are closed with this one."""
        return alive(self.children)

    def on_close(self) -> None:
        """Drop what a closed resource no longer needs. Subclasses override this."""

    def add_targets(self, targets: Iterable[Resource]) -> None:
        """Note one more pointer from this resource to each target, and keep those alive."""
        with _links_lock:
            counts, keepalive = vars(self).setdefault("targets", {}), self.keepalive
            for target in targets:
                counts[target] = counts.get(target, 0) + 1
                if counts[target] == 1:
                    referrers = vars(target).setdefault("referrers", set())
                    referrers.add(weakref.ref(self, referrers.discard))
                if isinstance(keepalive, PointerKeepalive):
                    keepalive.targets[id(target)] = target.keepalive
                    if target.keepalive is None:
                        self._expire_keepalive()
            if isinstance(keepalive, Lease) and counts:
                self._expire_keepalive()
                self._refresh_keepalive()

    def remove_targets(self, targets: Iterable[Resource]) -> None:
        """Note one pointer fewer to each target. A target with none left is no longer kept alive."""
        with _links_lock:
            counts, keepalive = self.targets, self.keepalive
            for target in targets:
                if counts.get(target, 0) > 1:
                    counts[target] -= 1
                elif target in counts:
                    del counts[target]
                    target.referrers.discard(weakref.ref(self))
                    if isinstance(keepalive, PointerKeepalive):
                        keepalive.targets.pop(id(target), None)

    def require_keepalive(self) -> Keepalive:
        """Return the references that keep this resource and its targets alive during a launch.

        If a target has been closed, the stored pointers are read from the device again, because a kernel may
        have overwritten them. Raises ClosedError if this resource is closed, or still points to a closed one.
        """
        while (keepalive := self.keepalive) is None:
            unvisited, visited = [self], set[Resource]()
            while unvisited:
                resource = unvisited[-1]
                if resource.keepalive is not None or resource in visited:
                    unvisited.pop()._refresh_keepalive()
                    continue
                visited.add(resource)
                resource.acquire_lease()
                if resource._expired_targets():
                    resource.review_targets()
                unvisited += resource._expired_targets()
        return keepalive

    def review_targets(self) -> None:
        """Remove the closed targets that this no longer points to. Raises ClosedError if it points to one."""
        for target in self._expired_targets():
            target.acquire_lease()

    def describe_pointers_to(self, target: Resource) -> list[str]:
        """Name the parts of this resource that pointed to `target` when rawcuda last looked."""
        return [self.label]

    def _expired_targets(self) -> list[Resource]:
        return [target for target in list(self.targets) if target.keepalive is None]

    def _mark_closed(self, reason: str) -> None:
        if locate := self.state.capabilities.caller_location:
            reason += f" at {locate()} (and made at {self.made_at})"
        self.closed_reason = self.closed_reason or reason
        self.lease = self.keepalive = None
        self._expire_keepalive()
        self.state.detached.discard(self)
        for target in list(vars(self).pop("targets", ())):
            target.referrers.discard(weakref.ref(self))
        self.on_close()

    def _expire_keepalive(self) -> None:
        """Set `keepalive` to None here and in all direct and indirect referrers."""
        expiring = [self]
        while expiring:
            resource = expiring.pop()
            resource.keepalive = None
            expiring += (referrer for referrer in alive(resource.referrers) if referrer.keepalive is not None)

    def _refresh_keepalive(self) -> None:
        """Make a new keepalive if this has none, and if it and its targets are all usable."""
        with _links_lock:
            if self.keepalive is None and (lease := self.lease) is not None:
                targets = {id(target): target.keepalive for target in list(self.targets)}
                if None not in targets.values():
                    self.keepalive = PointerKeepalive(lease, targets) if targets else lease
                    # Another thread may have closed something just before that assignment.
                    if self.lease is None or self._expired_targets():
                        self._expire_keepalive()
