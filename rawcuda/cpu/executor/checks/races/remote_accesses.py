"""Requires each access to another block's shared memory to happen before that block exits."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.checks.races.clocks import Timeline
from rawcuda.cpu.executor.checks.races.ordering import Ordering
from rawcuda.cpu.executor.checks.races.visits import Visit
from rawcuda.cpu.executor.errors import FaultError


class RemoteAccesses:
    """The latest access of each thread of a batch to each other block of its cluster."""

    def __init__(self, batch: Batch, timeline: Timeline, ordering: Ordering) -> None:
        self._batch = batch
        self._timeline = timeline
        self._ordering = ordering
        self._stamps, self._locations = np.zeros((2, batch.thread_count, batch.launch.cluster_size), np.int64)

    def note(self, visit: Visit) -> None:
        """Note an access to the batch's shared memory."""
        launch, target = self._batch.launch, visit.target
        owners = (target.index + target.start) * visit.access.element_bytes // launch.shared_bytes
        if (is_remote := owners != self._batch.block_of[visit.lanes]).any():
            lanes = visit.lanes[is_remote]
            ranks = np.broadcast_to(owners, len(is_remote))[is_remote] % launch.cluster_size
            self._stamps[lanes, ranks] = visit.time | self._ordering.clocks.ids[lanes]
            self._locations[lanes, ranks] = visit.locations[is_remote]

    def check(self) -> None:
        """Raise FaultError for an access that no thread of its owner came after. All must have exited."""
        batch, (lanes, ranks) = self._batch, self._stamps.nonzero()
        owners = batch.block_of[lanes] - batch.cluster_rank[lanes] + ranks
        stamps = self._stamps[lanes, ranks]
        index = self._ordering.find_unknown_to_blocks(stamps, self._locations[lanes, ranks], owners)
        if index is None:
            return
        site, access, _ = self._timeline.event_of(int(stamps[index]))
        owner, _ = batch.launch.coordinates(batch.blocks[owners[index]], 0)
        fault = FaultError(
            lanes[index],
            f"its {access.nbytes}-byte {access.verb} in the shared memory of block {owner} "
            "races with that block's exit",
            kind="race",
            notes=[
                "a block must not exit while others may use its memory; end the kernel with a cluster sync"
            ],
        )
        fault.locate(site.instruction, 0)
        raise fault
