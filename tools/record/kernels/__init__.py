"""Cases that need a whole kernel, because their threads work together or their operands are in memory."""

from tools.record.kernels import clusters, copies, matrices, mbarriers, scalars

FAMILIES = {
    "mma": matrices.mma_cases,
    "wmma": matrices.wmma_cases,
    "fragments": matrices.fragment_cases,
    "mbarriers": mbarriers.cases,
    "bulk copies": copies.bulk_cases,
    "tensor loads": copies.tensor_load_cases,
    "tensor stores": copies.tensor_store_cases,
    "clusters": clusters.cases,
    "wide atomics": scalars.atomic_cases,
    "scalar video": scalars.video_cases,
}
