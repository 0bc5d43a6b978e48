"""Loads, stores, fences, and conversions between state spaces."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import WINDOWS, Access
from rawcuda.cpu.executor.clusters import FIRST_REMOTE_ADDRESS
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Address, Decoder, lowers
from rawcuda.cpu.executor.errors import InvalidPtxError, UnsupportedError
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.executor.types import BITS, DTYPES, FLOATS, HALVES, INTEGERS
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Operand

_SPACES: tuple[str, ...] = ("global", "shared", "local", "const", "param", "param::entry", "param::func")
_SPACES += ("shared::cta", "shared::cluster")
_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_SCOPES = ("cta", "cluster", "gpu", "sys")
_STORED_TYPES = (*BITS, *INTEGERS, *FLOATS, *HALVES, "b8", "u8", "s8", "b128")
CACHE_HINTS = ("L1::", "L2::")
_SPACE_OF_REGION = {"constant": "const", "arguments": "param"}


def decode_space(decoder: Decoder) -> str | None:
    """Consume and return the instruction's state space. None means that its addresses are generic."""
    space = decoder.option(*_SPACES)
    return space and space.partition("::")[0]


def decode_access(
    decoder: Decoder, verb: str, operand: Operand, ptx_type: str, vector_length: int
) -> tuple[Access, Address]:
    """Decode the memory operand of a load, store or atomic, with its state space, order and scope."""
    address = decoder.address(operand, decode_space(decoder))
    order: str | None
    scope: str | None
    if verb == "atomic update":
        order, scope = decoder.option(*_ORDERS) or "relaxed", decoder.option(*_SCOPES) or "gpu"
    else:
        order, scope = decoder.option("weak", "volatile", *_ORDERS), decoder.option(*_SCOPES)
    # There are no caches here, so hints about them change nothing.
    decoder.ignore(*CACHE_HINTS)
    size = DTYPES[ptx_type].itemsize
    return Access(address.space, verb, size, vector_length, order or "weak", scope, address.pointer), address


def _decode_load_or_store(decoder: Decoder, verb: str, operand: Operand) -> tuple[str, Access, Address]:
    """Return the type of the elements too. A `.b128` value is moved as a vector of two `.b64`."""
    ptx_type, length = decoder.choice(*_STORED_TYPES), decoder.vector_length()
    if ptx_type == "b128":
        ptx_type, length = "b64", 2
    decoder.option("ca", "cg", "cs", "lu", "cv", "wb", "wt")
    decoder.ignore("nc", "mmio", "unified")
    return ptx_type, *decode_access(decoder, verb, operand, ptx_type, length)


@lowers("ld ldu")
def _load(decoder: Decoder) -> Step:
    target, source, *_cache_policy = decoder.operands(2, 3)
    ptx_type, reading, (_, base, offset, _) = _decode_load_or_store(decoder, "read", source)
    registers = decoder.elements(target, reading.vector_length)
    writers = [decoder.write(register, ptx_type, wider=True) for register in registers]
    # These are the loads with which a loop can wait for another thread's store.
    may_poll = reading.order != "weak" or "cv" in decoder.instruction.modifiers
    decoder.routine.may_poll |= may_poll

    def step(threads: ActiveThreads) -> None:
        for write, values in zip(writers, access.load(threads, reading, base(threads), offset), strict=True):
            write(threads, values)
        threads.batch.has_polled |= may_poll

    return step


@lowers("st")
def _store(decoder: Decoder) -> Step:
    if "bulk" in decoder.unread:
        raise UnsupportedError
    if "const" in decoder.unread:
        raise InvalidPtxError("'st' cannot write to the .const state space")
    target, source, *_cache_policy = decoder.operands(2, 3)
    ptx_type, writing, (_, base, offset, _) = _decode_load_or_store(decoder, "write", target)
    values = decoder.elements(source, writing.vector_length)
    readers = [decoder.read(value, ptx_type, wider=True) for value in values]
    decoder.block.writes_memory |= writing.space != "local"

    def step(threads: ActiveThreads) -> None:
        access.store(threads, writing, base(threads), offset, [read(threads) for read in readers])

    return step


@lowers("cvta")
def _convert_address(decoder: Decoder) -> Step:
    from_generic, space, ptx_type = decoder.flag("to"), decode_space(decoder), decoder.choice("u64", "u32")
    if space is None:
        raise InvalidPtxError("'cvta' needs a state space, such as .global")
    if space == "param" and not decoder.routine.declaration.is_kernel:
        space = "local"
    window = np.array([WINDOWS.get(space, 0)], np.uint64).astype(DTYPES[ptx_type])
    if not window:
        return decoder.compute(lambda address: address, ptx_type, ptx_type)
    shift = -window if from_generic else window
    return decoder.compute(lambda address: address + shift, ptx_type, ptx_type)


@lowers("isspacep")
def _is_in_space(decoder: Decoder) -> Step:
    includes_cluster, space = "shared::cluster" in decoder.unread, decode_space(decoder)

    def is_in_space(threads: ActiveThreads, addresses: Lanes) -> Lanes:
        inside = access.in_windows(addresses)
        if space == "shared" and not includes_cluster and threads.batch.launch.cluster_size > 1:
            return inside[space] & (addresses % 2**32 < FIRST_REMOTE_ADDRESS)
        if space in inside:
            return inside[space]
        table = threads.batch.launch.context.space
        indices, region_of = np.unique(table.indices_of(addresses), return_inverse=True)
        spaces = np.array([_SPACE_OF_REGION.get(table.spans[index].kind, "global") for index in indices])
        return (spaces == space)[region_of] & ~(inside["shared"] | inside["local"])

    target, source = decoder.operands(2)
    read, write = decoder.read(source, "u64"), decoder.write(target, "pred")
    return lambda threads: write(threads, is_in_space(threads, read(threads)))


@lowers("membar fence")
def _fence(decoder: Decoder) -> Step:
    """Every access is visible to all threads at once here, so only the search for races needs fences."""
    modifiers = set(decoder.unread)
    if "proxy" in modifiers or "mbarrier_init" in modifiers:
        return no_operation(decoder)
    decoder.unread.clear()
    scope = next((scope for scope in _SCOPES if scope in modifiers), "gpu")
    order = next((order for order in ("acquire", "release") if order in modifiers), "acq_rel")

    def step(threads: ActiveThreads) -> None:
        if checker := threads.batch.checker:
            checker.fence(threads.lanes, order, scope)

    return step


@lowers("prefetch prefetchu applypriority discard griddepcontrol setmaxnreg pmevent")
def no_operation(decoder: Decoder) -> Step:
    """Hints have no effect here, since there are no caches."""
    decoder.unread.clear()
    return lambda _threads: None


@lowers("createpolicy")
def _create_cache_policy(decoder: Decoder) -> Step:
    decoder.unread.clear()
    write, zero = decoder.write(decoder.operands(1, 2, 3, 4)[0], "b64"), decoder.read(0, "b64")
    return lambda threads: write(threads, zero(threads))
