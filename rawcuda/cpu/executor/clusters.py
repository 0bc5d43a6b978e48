"""The addresses through which a block reaches the shared memory of the others in its cluster.

A plain shared address belongs to the thread's own block. Any other has its block's rank, plus 1, in its top
five bits.
"""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.memory import Lanes, Region

FIRST_REMOTE_ADDRESS = 1 << 27
_RANK_BITS = 31 * FIRST_REMOTE_ADDRESS


def map_to_rank(batch: Batch, lanes: Lanes, addresses: Lanes, ranks: Lanes) -> Lanes:
    """Return the addresses of the same places in other blocks. They may be shared or generic."""
    tags = np.where(ranks == batch.cluster_rank[lanes], 0, np.minimum(ranks, 30) + 1).astype(addresses.dtype)
    return addresses & ~addresses.dtype.type(_RANK_BITS) | tags * FIRST_REMOTE_ADDRESS


def rank_of(batch: Batch, lanes: Lanes, addresses: Lanes) -> Lanes:
    """Return the rank of the block that each address belongs to."""
    tags = ((addresses & _RANK_BITS) // FIRST_REMOTE_ADDRESS).astype(np.int64)
    return np.where(tags == 0, batch.cluster_rank[lanes], tags - 1)


def owner_of(batch: Batch, lanes: Lanes, addresses: Lanes) -> Lanes:
    """Return the index in the batch of the block that each address belongs to."""
    return batch.block_of[lanes] - batch.cluster_rank[lanes] + rank_of(batch, lanes, addresses)


def remote_regions(variables: list[Region], cluster_size: int) -> list[Region]:
    """Return a region for each shared variable of each block, as the rest of its cluster sees it."""
    return [
        Region(
            variable.start + (rank + 1) * FIRST_REMOTE_ADDRESS,
            variable.nbytes,
            f"{variable.label} in the block of rank {rank}",
            "shared",
            offset=variable.offset,
        )
        for rank in range(cluster_size)
        for variable in variables
    ]
