"""The kinds of access that the PTX memory model tells apart, and which pairs of them must be ordered."""

from __future__ import annotations

import enum
from functools import cache
from typing import NamedTuple

from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.checks.operations import CheckedOperation

# These say how far a fence or an atomic reaches. Each launch is on one device.
NO_SCOPE, BLOCK_SCOPE, DEVICE_SCOPE = range(3)


def reach_of(scope: str | None) -> int:
    return BLOCK_SCOPE if scope == "cta" else DEVICE_SCOPE


class Kind(NamedTuple):
    """All that matters about an access in deciding whether it conflicts with another."""

    verb: str
    strength: str  # It is "weak", "volatile", "strong" or, for a copy that is in flight, "async".
    scope: int = DEVICE_SCOPE
    polls: bool = False  # It reads a value by which its thread may learn of another's progress.
    skips_cache: bool = False  # It is a weak load that does not use the multiprocessor's cache.

    @property
    def is_weak(self) -> bool:
        return self.strength in ("weak", "async")

    @property
    def follows_its_own_kind(self) -> bool:
        """Whether it observes all earlier ones at its location, so that only the last need be remembered."""
        return self.verb == "atomic update" and self.polls and self.scope == DEVICE_SCOPE


def kind_of(operation: CheckedOperation, access: Access) -> Kind:
    verb, order = access.verb, access.order
    if access.is_async:
        return Kind(verb, "async")
    if order == "mbarrier":
        return Kind(verb, "strong")  # `phases` knows what a thread learns from this.
    if verb == "read" and order == "weak":
        if operation.is_expected_by_cas:
            # A loop around `atomicCAS` starts from a plain read, and is right whatever that returns.
            return Kind(verb, "strong")
        order = "volatile" if "cv" in operation.modifiers else order
    if order == "weak":
        return Kind(verb, order, skips_cache=operation.opcode == "ld" and "cg" in operation.modifiers)
    if order == "volatile":
        return Kind(verb, order, polls=verb == "read" and operation.is_compared)
    return Kind(verb, "strong", reach_of(access.scope), verb == "read" or operation.is_used)


class Conflict(enum.Enum):
    """Which threads must order two accesses to one place."""

    ALL_THREADS = enum.auto()
    DIFFERENT_BLOCKS = enum.auto()


@cache
def conflict_between(first: Kind, second: Kind) -> Conflict | None:
    """Return None if two such accesses need no order, because both read or they are morally strong.

    PTX counts `volatile` as strong, but C++ does not, and it is the usual way to hide a missing barrier. So
    a volatile store needs no order only against a poll, or against a load or store that is really atomic.
    """
    if first.verb == second.verb == "read":
        return None
    if first.is_weak or second.is_weak:
        return Conflict.ALL_THREADS
    for store, other in ((first, second), (second, first)):
        is_data = other.strength == "volatile" or other.verb == "atomic update"
        if store[:2] == ("write", "volatile") and is_data and not other.polls:
            return Conflict.ALL_THREADS
    return None if first.scope == second.scope == DEVICE_SCOPE else Conflict.DIFFERENT_BLOCKS
