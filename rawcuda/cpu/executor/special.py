"""The special registers, as arrays over a batch."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rawcuda.cpu.memory import Lanes

if TYPE_CHECKING:
    from rawcuda.cpu.executor.batch import Batch

UNSUPPORTED = (
    "%cluster",
    "%nclusterid",
    "%is_explicit_cluster",
    "%pm",
    "%reserved_smem",
    "%aggr_smem",
    "%current_graph",
)


def _for_all(value: int) -> Lanes:
    return np.array([value], np.uint64)


def _axes(name: str, read: Callable[[int, Batch], Lanes]) -> dict[str, Callable[[Batch], Lanes]]:
    return {f"%{name}.{letter}": partial(read, axis) for axis, letter in enumerate("xyz")} | {
        f"%{name}.w": lambda _batch: _for_all(0)
    }


REGISTERS: dict[str, Callable[[Batch], Lanes]] = {
    **_axes("tid", lambda axis, batch: batch.thread_index[axis]),
    **_axes("ctaid", lambda axis, batch: batch.block_index[axis]),
    **_axes("ntid", lambda axis, batch: _for_all(batch.launch.block[axis])),
    **_axes("nctaid", lambda axis, batch: _for_all(batch.launch.grid[axis])),
    "%laneid": lambda batch: batch.thread_of & 31,
    "%warpid": lambda batch: batch.thread_of >> 5,
    "%nwarpid": lambda _batch: _for_all(64),
    "%smid": lambda _batch: _for_all(0),
    "%nsmid": lambda _batch: _for_all(1),
    "%gridid": lambda batch: _for_all(batch.launch.number),
    "%lanemask_eq": lambda batch: batch.lane_bit,
    "%lanemask_lt": lambda batch: batch.lane_bit - 1,
    "%lanemask_le": lambda batch: batch.lane_bit * 2 - 1,
    "%lanemask_gt": lambda batch: ~(batch.lane_bit * 2 - 1),
    "%lanemask_ge": lambda batch: ~(batch.lane_bit - 1),
    "%dynamic_smem_size": lambda batch: _for_all(batch.launch.dynamic_shared_bytes),
    "%total_smem_size": lambda batch: _for_all(batch.launch.shared_bytes),
    # The clock ticks once a nanosecond.
    **dict.fromkeys(
        ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), lambda _batch: _for_all(time.time_ns())
    ),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), lambda _batch: _for_all(time.time_ns() >> 32)),
    **{f"%envreg{number}": lambda _batch: _for_all(0) for number in range(32)},
    "%envreg1": lambda batch: _for_all(batch.launch.workspace >> 32),
    "%envreg2": lambda batch: _for_all(batch.launch.workspace % 2**32),
}
