"""Describes a race: both accesses, the object, and what is missing between them."""

from __future__ import annotations

from typing import NamedTuple

from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.checks.races.clocks import BLOCK, WARP, Event
from rawcuda.cpu.executor.checks.races.kinds import DEVICE_SCOPE, Conflict, Kind, conflict_between
from rawcuda.cpu.executor.checks.races.search import Search, Searches
from rawcuda.cpu.executor.checks.requests import Place
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.program import Kernel

UNFENCED_LOCK = (
    "the other thread took a lock, and stored with no fence of a wide enough scope after that; "
    "a __threadfence() must follow the atomicCAS"
)
FLAG_ORDER = (
    "If a flag or a lock is meant to order them, "
    "the other thread needs a __threadfence() between its access and setting that"
)
MBARRIER_ORDER = (
    "If an mbarrier is meant to order them, "
    "the other thread must arrive after its access, and this one must wait before its own"
)


class Party(NamedTuple):
    """One of the two accesses of a race."""

    time: int
    thread_id: int
    kind: Kind
    event: Event


def race_error(
    kernel: Kernel, batch: Batch, place: Place, this: Party, other: Party, missing: str
) -> FaultError:
    block, thread = batch.launch.coordinates(*divmod(other.thread_id, 1 << BLOCK))
    site, access, _ = other.event
    own_block, own_rank = divmod(this.thread_id, 1 << BLOCK)
    rival = (
        f"its own {_copy_name(access)}"
        if this.thread_id == other.thread_id
        else f"another thread's {access.verb}"
    )
    return FaultError(
        (own_block - batch.blocks.start) * batch.launch.threads_per_block + own_rank,
        f"{place} races with {rival}",
        kind="race",
        notes=[
            f"the other is the {access.nbytes}-byte {access.verb} of block {block}, thread {thread}, "
            f"at {site.describe(kernel)}",
            f"the address is {place.position(kernel, batch)}",
            missing,
        ],
    )


def _copy_name(access: Access) -> str:
    return "cp.async.bulk" if access.order == "bulk" else "cp.async"


def missing_fence(searches: Searches, node: int, stamp: int) -> str | None:
    """If a wider fence would order an access before a thread that knows `node`, say which."""
    question = searches.question(stamp)
    if Search(node, DEVICE_SCOPE).find(searches, question) is not None:
        return (
            "this thread saw the other's flag or atomic, but did not acquire it: "
            "a __threadfence() is missing before this access, or the fence there has too narrow a scope"
        )
    if Search(node, DEVICE_SCOPE, ignores_scopes=True).find(searches, question) is not None:
        return (
            "the other thread's fence orders its access only for its own block; "
            "it needs __threadfence(), or a release at device scope"
        )
    return None


def missing_order(this: Party, other: Party, suggestion: str | None, is_shared: bool) -> str:
    """Say what would order two accesses, between which there is no fence that could be widened."""
    distance = this.thread_id ^ other.thread_id
    if other.kind.strength == "async":
        access, then = other.event.access, ", and then a barrier" if distance else ""
        if access.order == "bulk" and access.verb == "write":
            return "the copy is still in flight; this thread must first wait for the mbarrier that it signals"
        name = _copy_name(access)
        return f"the {name} is still in flight; it needs a {name}.wait_group that covers it{then}"
    if conflict_between(this.kind, other.kind) is Conflict.DIFFERENT_BLOCKS:
        return (
            "the threads are in different blocks, and an access of block scope is atomic only in its own; "
            "use device scope, as in atomicAdd instead of atomicAdd_block"
        )
    if this.time == other.time:
        return "the threads store different values in the same instruction; let one store, or use an atomic"
    if other.event.access.order == "bulk" and other.kind.verb == "write":
        return "the copy has signalled an mbarrier, and this thread has not waited for that phase of it"
    if distance < 1 << WARP:
        remedy = "the threads are in one warp, with no __syncwarp() or __syncthreads() between the accesses"
    elif distance < 1 << BLOCK:
        remedy = "the threads are in one block, with no __syncthreads() between the accesses"
    elif is_shared:
        remedy = "the threads are in different blocks of a cluster, with no cluster sync between the accesses"
    else:
        remedy = (
            "the threads are in different blocks, and nothing orders the accesses; "
            "make both atomic, or put a grid sync or the end of a kernel between them"
        )
    return f"{remedy}. {suggestion}" if suggestion else remedy
