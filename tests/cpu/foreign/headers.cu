// Kernels made of the CUDA toolkit's own headers. The tests compile this with nvcc.

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/atomic>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace cg = cooperative_groups;

#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)

__global__ void half_precision(int* x) {
    __half2 pair = __hfma2(__float2half2_rn(x[THREAD] / 8.f), __float2half2_rn(3), __float2half2_rn(1));
    __nv_bfloat16 small = __hmax(__int2bfloat16_rn(x[THREAD] % 128), __float2bfloat16(-1));
    x[THREAD] = __half2int_rz(__high2half(pair)) + 1000 * __bfloat162int_rn(small);
}

__global__ void tiles(int* x) {
    auto block = cg::this_thread_block();
    int v = x[THREAD];
    int total = cg::reduce(cg::tiled_partition<8>(block), v, cg::plus<int>());
    block.sync();
    x[THREAD] = total + cg::inclusive_scan(cg::tiled_partition<32>(block), v) + cg::tiled_partition<64>(block).shfl(v, 40);
}

__global__ void block_sort(int* x) {
    using Sort = cub::BlockRadixSort<int, 64, 1>;
    __shared__ Sort::TempStorage room;
    int keys[1] = {x[THREAD]};
    Sort(room).Sort(keys);
    x[THREAD] = keys[0];
}

__global__ void block_scan(int* x) {
    using Scan = cub::BlockScan<int, 64>;
    __shared__ Scan::TempStorage room;
    Scan(room).ExclusiveSum(x[THREAD] % 2, x[THREAD]);
}

__global__ void library_atomics(int* x) {
    __shared__ int most;
    cuda::atomic_ref<int, cuda::thread_scope_block> shared(most);
    if (threadIdx.x == 0) shared.store(0);
    __syncthreads();
    shared.fetch_max(x[THREAD]);
    __syncthreads();
    x[THREAD] = shared.load();
}
