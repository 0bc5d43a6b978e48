// Correct kernels that are made of CUB, cooperative groups and libcu++, none of which may get a report.

#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cub/agent/single_pass_scan_operators.cuh>
#include <cub/block/block_discontinuity.cuh>
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>
#include <cuda/semaphore>

#include "pairs.h"

namespace cg = cooperative_groups;

// 3 x 96: correct
KERNEL(partial_tile) {
    using Load = cub::BlockLoad<int, 96, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
    using Store = cub::BlockStore<int, 96, 4, cub::BLOCK_STORE_TRANSPOSE>;
    __shared__ union {
        Load::TempStorage load;
        Store::TempStorage store;
    } room;
    int items[4], count = 301 + flags[0];
    Load(room.load).Load(data + 384 * B, items, count);
    __syncthreads();
    Store(room.store).Store(fresh + 384 * B, items, count);
}

template <cub::BlockReduceAlgorithm algorithm> __device__ int sum_of_first(int count) {
    using Reduce = cub::BlockReduce<int, 80, algorithm>;
    __shared__ typename Reduce::TempStorage room;
    return Reduce(room).Sum(T, count);
}

// 2 x 80: correct
KERNEL(reductions) {
    int count = 70 + flags[0];
    int total = sum_of_first<cub::BLOCK_REDUCE_RAKING>(count) + sum_of_first<cub::BLOCK_REDUCE_WARP_REDUCTIONS>(count);
    if (T == 0) data[B] = total;
}

template <cub::BlockScanAlgorithm algorithm> __device__ int sum_before() {
    using Scan = cub::BlockScan<int, 80, algorithm>;
    __shared__ typename Scan::TempStorage room;
    int sum, total;
    Scan(room).ExclusiveSum((int)T, sum, total);
    return sum + total;
}

// 2 x 80: correct
KERNEL(scans) { data[ID] = sum_before<cub::BLOCK_SCAN_RAKING_MEMOIZE>() + sum_before<cub::BLOCK_SCAN_WARP_SCANS>(); }

// 2 x 64: correct
KERNEL(sorts) {
    using Radix = cub::BlockRadixSort<int, 64, 2>;
    using Merge = cub::BlockMergeSort<int, 64, 2>;
    __shared__ Radix::TempStorage radix;
    __shared__ Merge::TempStorage merge;
    int keys[2] = {int(T * 37 % 101), int(T * 91 % 53)};
    Radix(radix).SortDescending(keys, 0, 8);
    Merge(merge).Sort(keys, [](int a, int b) { return a < b; });
    data[ID] = keys[0] + keys[1];
}

// 2 x 64: correct
KERNEL(histogram) {
    using Histogram = cub::BlockHistogram<unsigned char, 64, 2, 64, cub::BLOCK_HISTO_SORT>;
    __shared__ Histogram::TempStorage room;
    __shared__ unsigned bins[64];
    unsigned char samples[2] = {(unsigned char)(T * 7 % 50), (unsigned char)(T % 3)};
    Histogram(room).Histogram(samples, bins);
    __syncthreads();
    data[ID] = bins[T];
}

// The scan with decoupled look-back. It is cooperative only so that one kernel can set up the tiles too.
// 12 x 64: correct
KERNEL(cooperative_look_back) {
    using Tiles = cub::ScanTileState<int>;
    using Prefix = cub::TilePrefixCallbackOp<int, cuda::std::plus<>, Tiles>;
    using Scan = cub::BlockScan<int, 64, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Prefix::TempStorage prefix_room;
    __shared__ Scan::TempStorage scan_room;
    Tiles tiles;
    tiles.Init(gridDim.x, fresh, 65536);
    tiles.InitializeStatus(gridDim.x);
    cg::this_grid().sync();
    int sum, total;
    if (B == 0) {
        Scan(scan_room).ExclusiveSum(1, sum, total);
        if (T == 0) tiles.SetInclusive(0, total);
    } else {
        Prefix prefix(tiles, prefix_room, {}, B);
        Scan(scan_room).ExclusiveSum(1, sum, prefix);
    }
    assert(sum == ID);
}

// 8 x 64: different blocks
KERNEL(cooperative_rounds) {
    cg::grid_group grid = cg::this_grid();
    for (int round = 0; round < 3; ++round) {
        data[ID] = round;
        grid.sync();
        flags[ID] += data[511 - ID];
        FIX(grid.sync());
    }
}

// 2 x 128: correct
KERNEL(groups) {
    auto block = cg::this_thread_block();
    auto half = cg::tiled_partition<64>(block);
    auto four = cg::tiled_partition<4>(block);
    data[ID] = cg::reduce(half, (int)T, cg::plus<int>()) + cg::exclusive_scan(half, 1);
    half.sync();
    flags[ID] = data[ID ^ 32];
    four.sync();
    fresh[ID] = flags[ID ^ 3];
    if (T % 3) {
        auto active = cg::coalesced_threads();
        data[1000 + ID] = cg::reduce(active, (int)T, cg::greater<int>()) + cg::inclusive_scan(active, 1);
        active.sync();
        flags[1000 + ID] = data[1000 + active.shfl(ID, 0)];
    }
}

// 2 x 64: correct
KERNEL(pipelines) {
    __shared__ int stages[2][64];
    auto block = cg::this_thread_block();
    auto pipeline = cuda::make_pipeline();
    cg::memcpy_async(block, stages[0], data, sizeof stages[0]);
    cg::wait(block);
    for (int step = 0; step < 4; ++step) {
        cuda::memcpy_async(&stages[~step & 1][T], &data[64 * step + T], sizeof(int), pipeline);
        pipeline.producer_commit();
        flags[ID] += stages[step & 1][63 - T];
        pipeline.consumer_wait();
        block.sync();
    }
}

__device__ cuda::binary_semaphore<cuda::thread_scope_device> semaphore(1);

// 3 x 8: correct
KERNEL(semaphores) {
    semaphore.acquire();
    data[0] += 1;
    semaphore.release();
}

// 4 x 32: did not acquire it
KERNEL(library_atomics) {
    cuda::atomic_ref<int, cuda::thread_scope_device> count(flags[0]);
    data[ID] = 1;
    count.fetch_add(1, cuda::memory_order_release);
    while (count.load(EITHER(cuda::memory_order_relaxed, cuda::memory_order_acquire)) < 128) {}
    fresh[ID] = data[127 - ID];
}
