"""Bulk copies and reductions, and the stores to another block that signal an mbarrier.

One thread moves many bytes. To the checks, that is an access by that thread for each chunk of 16.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import access, clusters, mbarriers
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.batch import AsyncCopy
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Address, Decoder, lowers
from rawcuda.cpu.executor.errors import FaultError, UnknownInstructionError, UnsupportedError
from rawcuda.cpu.executor.instructions.atomic import REDUCTIONS, reduce_into
from rawcuda.cpu.executor.instructions.memory import CACHE_HINTS, decode_space
from rawcuda.cpu.executor.tensor_map import CHUNK_BYTES
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.executor.types import DTYPES
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Operand

SIGNALS = "mbarrier::complete_tx::bytes"
_REDUCED_TYPES = ("b32", "b64", "u32", "s32", "u64", "s64", "f16", "bf16", "f32", "f64")


class Pieces(NamedTuple):
    """The parts of some copies, with an item for each part. So `threads` has each thread many times."""

    threads: ActiveThreads
    addresses: Lanes
    operand: Address  # This gives the state space of the addresses, and the pointer that they come from.

    def where(self, chosen: Lanes) -> Pieces:
        positions = np.flatnonzero(chosen)
        return Pieces(self.threads.subset(positions), self.addresses[positions], self.operand)

    def access(self, verb: str, piece_bytes: int, order: str = "weak") -> Access:
        size, (space, _, _, pointer) = min(piece_bytes, 4), self.operand
        return Access(space, verb, size, piece_bytes // size, order, pointer=pointer)

    def read(self, piece_bytes: int = CHUNK_BYTES, order: str = "weak") -> Lanes:
        """Return a row of bytes for each piece."""
        elements = access.load(self.threads, self.access("read", piece_bytes, order), self.addresses, 0)
        return np.stack(elements, axis=1).view(np.uint8)

    def write(self, rows: Lanes, order: str = "weak") -> None:
        writing = self.access("write", rows.shape[1], order)
        access.store(self.threads, writing, self.addresses, 0, list(rows.view(f"u{writing.element_bytes}").T))

    def reduce(self, rows: Lanes, operation: str, ptx_type: str, flushes: bool = False) -> None:
        """Combine each element of some rows with the one in memory, atomically."""
        values, (space, _, _, pointer) = rows.view(DTYPES[ptx_type]), self.operand
        updating = Access(space, "atomic update", values.itemsize, values.shape[1], "relaxed", "gpu", pointer)
        reduce_into(self.threads, updating, self.addresses, operation, ptx_type, list(values.T), flushes)


class Delivery(NamedTuple):
    """Data that is on its way to shared memory. When it is there, it counts `nbytes` at an mbarrier."""

    threads: ActiveThreads
    nbytes: Lanes
    copies: list[AsyncCopy]
    rank: int | None = None  # For a multicast, the mbarrier is the one in the block of this rank.


class Destination:
    """The last operands of a copy into shared memory: its mbarrier, and the mask of a multicast."""

    def __init__(self, decoder: Decoder, operands: list[Operand], space: str | None = "shared") -> None:
        is_multicast = decoder.flag("multicast::cluster")
        if len(operands) != 1 + is_multicast:
            raise UnknownInstructionError(f"Arguments mismatch for instruction '{decoder.opcode}'")
        self._decoder = decoder
        self._barrier = decoder.address(operands[0], space)
        self._read_mask = decoder.read(operands[1], "b16") if is_multicast else None

    def send(self, threads: ActiveThreads, target: Pieces, rows: Lanes, nbytes: Lanes) -> Iterator[Delivery]:
        """Start the writes of some threads, whose pieces are `target`."""
        if self._read_mask is None:
            yield Delivery(threads, nbytes, _start_writes(target, rows))
            return
        batch, masks = threads.batch, threads.broadcast(self._read_mask(threads))
        for rank in range(int(masks.max()).bit_length()):
            if len(senders := np.flatnonzero(masks >> rank & 1)):
                is_sent = np.isin(target.threads.lanes, threads.lanes[senders])
                own, addresses, operand = target.where(is_sent)
                addresses = clusters.map_to_rank(batch, own.lanes, addresses, rank)
                copies = _start_writes(Pieces(own, addresses, operand._replace(pointer=None)), rows[is_sent])
                yield Delivery(threads.subset(senders), threads.broadcast(nbytes)[senders], copies, rank)

    def step_of(self, move: Callable[[ActiveThreads], list[Delivery]]) -> Step:
        """Return the step that moves the data, and then ties it to its mbarriers."""
        self._decoder.move_data, self._decoder.block.writes_memory = move, True

        def step(all_threads: ActiveThreads) -> None:
            for threads, nbytes, copies, rank in move(all_threads):
                barrier, base = self._barrier, self._barrier.base(threads)
                if rank is not None:
                    barrier = barrier._replace(pointer=None)
                    base = clusters.map_to_rank(threads.batch, threads.lanes, base, rank)
                mbarriers.signal_later(threads, mbarriers.find(threads, barrier, base), copies, nbytes=nbytes)

        return step


def _start_writes(target: Pieces, rows: Lanes) -> list[AsyncCopy]:
    in_flight = target.threads.batch.async_copies
    first = len(in_flight)
    target.write(rows, "bulk")
    return in_flight[first:]


def operands_without_hint(decoder: Decoder, *counts: int) -> list[Operand]:
    """Return the operands of a bulk copy, without the cache policy that may be last."""
    has_policy = "L2::cache_hint" in decoder.unread
    decoder.ignore(*CACHE_HINTS)
    operands = decoder.operands(*(count + has_policy for count in counts))
    return list(operands[: len(operands) - has_policy])


def copy_bytes(decoder: Decoder) -> Step:
    """Return the step of a `cp.async.bulk` or a `cp.reduce.async.bulk` that has no tensor map."""
    *addresses, size = (operands := operands_without_hint(decoder, 3, 4, 5))[:3]
    target, source = (decoder.address(operand, decode_space(decoder)) for operand in addresses)
    read_size = decoder.read(size, "u32")
    reduction = (
        (decoder.choice(*REDUCTIONS), decoder.choice(*_REDUCED_TYPES)) if decoder.flag("reduce") else None
    )
    decoder.flag("noftz")

    def cut(threads: ActiveThreads) -> list[Pieces]:
        """Return the pieces of the target and those of the source, or nothing if all sizes are 0."""
        sizes = threads.broadcast(read_size(threads)).astype(np.int64)
        if (is_wrong := (sizes % CHUNK_BYTES != 0) | (sizes > mbarriers.MAX_COUNT)).any():
            size = sizes[is_wrong][0]
            problem = f"a bulk copy must be a multiple of 16 bytes and fit in shared memory, got {size:,}"
            raise FaultError(threads.lanes[is_wrong.argmax()], problem, raw.CUDA_ERROR_ILLEGAL_INSTRUCTION)
        owners = np.arange(len(sizes)).repeat(sizes // CHUNK_BYTES)
        offsets = CHUNK_BYTES * np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
        repeated, ends = threads.subset(owners), []
        for operand in (target, source) if len(owners) else ():
            starts = start_of(threads, operand)
            ends.append(Pieces(repeated, starts[owners] + offsets.astype(starts.dtype), operand))
        return ends

    def store(threads: ActiveThreads) -> None:
        if ends := cut(threads):
            rows = ends[1].read(order="bulk")
            if reduction:
                ends[0].reduce(rows, *reduction)
            else:
                ends[0].write(rows)

    if decoder.choice("bulk_group", SIGNALS) == "bulk_group":
        decoder.block.writes_memory = True
        return store
    destination = Destination(decoder, operands[3:])

    def load(threads: ActiveThreads) -> list[Delivery]:
        if not (ends := cut(threads)):
            return []
        if reduction:
            ends[0].reduce(ends[1].read(), *reduction)
            return [Delivery(threads, read_size(threads), [])]
        return list(destination.send(threads, ends[0], ends[1].read(), read_size(threads)))

    return destination.step_of(load)


@lowers("st.async red.async")
def _store_and_signal(decoder: Decoder) -> Step:
    if SIGNALS not in decoder.unread:
        raise UnsupportedError  # The forms for global memory are newer than sm_90.
    decoder.ignore("async", "weak", "relaxed", "cluster")
    decoder.choice(SIGNALS)
    operation = decoder.choice(*REDUCTIONS) if decoder.opcode == "red" else None
    ptx_type, space = decoder.choice(*_REDUCED_TYPES), decode_space(decoder)
    address, value, barrier = decoder.operands(3)
    target, destination = decoder.address(address, space), Destination(decoder, [barrier], space)
    readers = [decoder.read(part, ptx_type) for part in decoder.elements(value, decoder.vector_length())]

    def move(threads: ActiveThreads) -> list[Delivery]:
        rows = np.stack([threads.broadcast(read(threads)) for read in readers], axis=1).view(np.uint8)
        pieces, nbytes = Pieces(threads, start_of(threads, target), target), np.array(rows.shape[1:])
        if operation:
            pieces.reduce(rows, operation, ptx_type)
            return [Delivery(threads, nbytes, [])]
        return list(destination.send(threads, pieces, rows, nbytes))

    return destination.step_of(move)


def start_of(threads: ActiveThreads, operand: Address) -> Lanes:
    """Return the address that an operand gives in each thread."""
    return threads.broadcast(access.add_offset(operand.base(threads), operand.offset))
