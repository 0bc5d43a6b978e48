"""PTX's read-only special registers, such as `%tid.x` and `%clock`."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.memory import Lanes

# A kernel that reads a register whose name starts with one of these is refused at launch.
UNSUPPORTED_PREFIXES = ("%pm", "%reserved_smem", "%aggr_smem", "%current_graph")


def _uniform(value: int) -> Lanes:
    return np.array([value], np.uint64)


def _axes(name: str, read: Callable[[int, Batch], Lanes]) -> dict[str, Callable[[Batch], Lanes]]:
    """Return the entries for a vector such as `%tid`. Its fourth component is always 0."""
    entries = {f"%{name}.{letter}": partial(read, axis) for axis, letter in enumerate("xyz")}
    return {**entries, f"%{name}.w": lambda _batch: _uniform(0)}


# Each function returns a value for every thread of a batch, or a single value for all of them.
SPECIAL_REGISTERS: dict[str, Callable[[Batch], Lanes]] = {
    **_axes("tid", lambda axis, batch: batch.thread_index[axis]),
    **_axes("ctaid", lambda axis, batch: batch.block_index[axis]),
    **_axes("ntid", lambda axis, batch: _uniform(batch.launch.block[axis])),
    **_axes("nctaid", lambda axis, batch: _uniform(batch.launch.grid[axis])),
    **_axes("clusterid", lambda axis, batch: batch.block_index[axis] // batch.launch.cluster[axis]),
    **_axes("cluster_ctaid", lambda axis, batch: batch.block_index[axis] % batch.launch.cluster[axis]),
    **_axes("nclusterid", lambda axis, batch: _uniform(batch.launch.cluster_grid[axis])),
    **_axes("cluster_nctaid", lambda axis, batch: _uniform(batch.launch.cluster[axis])),
    "%cluster_ctarank": lambda batch: batch.cluster_rank,
    "%cluster_nctarank": lambda batch: _uniform(batch.launch.cluster_size),
    "%is_explicit_cluster": lambda batch: _uniform(batch.launch.has_explicit_cluster),
    "%laneid": lambda batch: batch.rank_in_block & 31,
    "%warpid": lambda batch: batch.rank_in_block >> 5,
    "%nwarpid": lambda _batch: _uniform(64),
    "%smid": lambda batch: (batch.blocks.start + batch.block_of) % batch.launch.context.multiprocessors,
    "%nsmid": lambda batch: _uniform(batch.launch.context.multiprocessors),
    "%gridid": lambda batch: _uniform(batch.launch.grid_id),
    "%lanemask_eq": lambda batch: batch.lane_bit,
    "%lanemask_lt": lambda batch: batch.lane_bit - 1,
    "%lanemask_le": lambda batch: batch.lane_bit * 2 - 1,
    "%lanemask_gt": lambda batch: ~(batch.lane_bit * 2 - 1),
    "%lanemask_ge": lambda batch: ~(batch.lane_bit - 1),
    "%dynamic_smem_size": lambda batch: _uniform(batch.launch.dynamic_shared_bytes),
    "%total_smem_size": lambda batch: _uniform(batch.launch.shared_bytes),
    # Every clock counts nanoseconds.
    **dict.fromkeys(
        ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), lambda _batch: _uniform(time.time_ns())
    ),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), lambda _batch: _uniform(time.time_ns() >> 32)),
    **{f"%envreg{number}": lambda _batch: _uniform(0) for number in range(32)},
    # Cooperative groups find the barrier of the grid through these two.
    "%envreg1": lambda batch: _uniform(batch.launch.grid_barrier_address >> 32),
    "%envreg2": lambda batch: _uniform(batch.launch.grid_barrier_address % 2**32),
}
