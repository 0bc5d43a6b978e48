// Kernels that use tensor cores, barriers and clusters through CUDA's own headers.

#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cuda/barrier>
#include <cuda/pipeline>
#include <mma.h>

#include "sm90.h"

namespace cg = cooperative_groups;
using namespace nvcuda;
using BlockBarrier = cuda::barrier<cuda::thread_scope_block>;

// This multiplies matrices of small integers, through padded rows, and checks every element of the result.
template <int m, int n, int k, class Stored, class Element, class Sum, class Left, class Right>
__device__ void check_product() {
    constexpr int stride = 48;
    __shared__ alignas(32) Stored a[32 * stride], b[32 * stride];
    __shared__ alignas(32) Sum c[32 * stride];
    auto at = [](auto layout, int row, int column) {
        return cuda::std::is_same_v<decltype(layout), wmma::row_major*> ? row * stride + column : column * stride + row;
    };
    for (int i = T; i < m * k; i += 32) a[at((Left*)0, i / k, i % k)] = Stored(float(i % 7));
    for (int i = T; i < k * n; i += 32) b[at((Right*)0, i / n, i % n)] = Stored(float(i % 5));
    __syncwarp();
    wmma::fragment<wmma::matrix_a, m, n, k, Element, Left> left;
    wmma::fragment<wmma::matrix_b, m, n, k, Element, Right> right;
    wmma::fragment<wmma::accumulator, m, n, k, Sum> sum;
    wmma::fill_fragment(sum, Sum(1));
    wmma::load_matrix_sync(left, a, stride);
    wmma::load_matrix_sync(right, b, stride);
    wmma::mma_sync(sum, left, right, sum);
    wmma::store_matrix_sync(c, sum, stride, wmma::mem_col_major);
    __syncwarp();
    for (int i = T; i < m * n; i += 32) {
        int expected = 1;
        for (int j = 0; j < k; j++) expected += (i / n * k + j) % 7 * ((j * n + i % n) % 5);
        CHECK(float(c[i % n * stride + i / n]) == expected);
    }
}

// 1 x 32: correct
KERNEL(products_of_each_type) {
    check_product<8, 32, 16, half, half, half, wmma::col_major, wmma::row_major>();
    check_product<32, 8, 16, __nv_bfloat16, __nv_bfloat16, float, wmma::row_major, wmma::row_major>();
    check_product<16, 16, 8, float, wmma::precision::tf32, float, wmma::row_major, wmma::col_major>();
    check_product<16, 16, 16, signed char, signed char, int, wmma::col_major, wmma::row_major>();
}

// 1 x 32: correct
KERNEL(product_of_doubles) { check_product<8, 8, 4, double, double, double, wmma::col_major, wmma::col_major>(); }

__device__ void square(float* to, const half* from, int stride = 16) {
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> right;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum;
    wmma::fill_fragment(sum, 0);
    wmma::load_matrix_sync(left, from, stride);
    wmma::load_matrix_sync(right, from, stride);
    wmma::mma_sync(sum, left, right, sum);
    wmma::store_matrix_sync(to, sum, 16, wmma::mem_row_major);
}

// 1 x 32: stores an uninitialised value
KERNEL(padding_row_is_uninitialized) {
    __shared__ alignas(32) half a[16][16];
    __shared__ alignas(32) float c[16][16];
    for (int i = T; i < 11 * 16; i += 32) a[i / 16][i % 16] = i;
    __syncwarp();
    square(c[0], a[0]);
    __syncwarp();
    if (T < 11) data[T] = c[T][EITHER(11, 10)];
}

// 1 x 64: with no __syncthreads() between the accesses
KERNEL(tile_loaded_by_another_warp) {
    __shared__ alignas(32) half a[256];
    for (int i = T; i < 256; i += 64) a[i] = i;
    EITHER(__syncwarp(), __syncthreads());
    square((float*)fresh + T / 32 * 256, a);
}

// 1 x 64: correct
KERNEL(one_lane_releases_a_tile_that_its_warp_loaded) {
    __shared__ alignas(32) half a[256];
    __shared__ Barrier done;
    if (T == 0) init(&done, 1);
    __syncthreads();
    if (T < 32) {
        for (int i = T; i < 256; i += 32) a[i] = i;
        square((float*)fresh, a);
        if (T == 0) arrive(&done);
    } else {
        wait(&done);
        VOLATILE(a[2 * T]) = 0;
    }
}

// 1 x 32: 4-byte write
KERNEL(last_tile_is_out_of_bounds) { square((float*)data + 65536 - EITHER(248, 256), (half*)flags); }

// 1 x 32: with a stride of 40 bytes is misaligned
KERNEL(stride_is_misaligned) { square((float*)data, (half*)flags, EITHER(20, 24)); }

// 1 x 64: all 32 lanes of its warp must run this instruction, and only 0x0000ffff do
KERNEL(half_a_warp_at_the_barrier) {
    if (T >= EITHER(48, 32)) return;
    square((float*)data + T / 32 * 256, (half*)flags);
}

// 1 x 64: correct
KERNEL(lanes_meet_again_after_a_spin) {
    if (T == 0) while (!VOLATILE(flags[1000])) {}
    if (T == 32) VOLATILE(flags[1000]) = 1;
    square((float*)data + T / 32 * 256, (half*)flags);
}

__device__ void count_up(int* items, int count) {
    for (int i = T; i < count; i += blockDim.x) items[i] = i;
    PTX("fence.proxy.async;");
    __syncthreads();
}

// 2 x 80: correct
KERNEL(barrier_in_a_loop) {
    __shared__ BlockBarrier barrier;
    __shared__ int ring[80];
    if (T == 0) init(&barrier, 80);
    __syncthreads();
    int value = T;
    for (int round = 1; round <= 5; round++) {
        ring[T] = value;
        barrier.arrive_and_wait();
        value = ring[(T + 1) % 80];
        auto token = barrier.arrive();
        CHECK(value == (T + round) % 80);
        barrier.wait(static_cast<decltype(token)&&>(token));
    }
    if (T >= 40) return barrier.arrive_and_drop();
    barrier.arrive_and_wait();
    barrier.arrive_and_wait();
}

// 2 x 64: correct
KERNEL(copies_that_signal_a_barrier) {
    __shared__ BlockBarrier barrier;
    __shared__ alignas(16) int bulk[256], small[64];
    if (T == 0) init(&barrier, 64);
    count_up(data += 256 * B, 256);
    cuda::memcpy_async(cg::this_thread_block(), bulk, data, cuda::aligned_size_t<16>(1024), barrier);
    cuda::memcpy_async(small + T, data + T + 1, cuda::aligned_size_t<4>(4), barrier);
    barrier.arrive_and_wait();
    CHECK(bulk[255 - T] == 255 - T && small[63 - T] == 64 - T);
}

// 3 x 64: correct
KERNEL(pipeline_of_a_block) {
    __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
    __shared__ alignas(16) int stages[2][64];
    count_up(data += 384 * B, 384);
    auto block = cg::this_thread_block();
    auto pipeline = cuda::make_pipeline(block, &state);
    for (int used = 0, fetched = 0; used < 6; used++) {
        for (; fetched < min(used + 2, 6); fetched++) {
            pipeline.producer_acquire();
            cuda::memcpy_async(block, stages[fetched % 2], data + 64 * fetched, 256, pipeline);
            pipeline.producer_commit();
        }
        pipeline.consumer_wait();
        CHECK(stages[used % 2][63 - T] == 64 * used + 63 - T);
        pipeline.consumer_release();
    }
}

// 2 x 96: correct
KERNEL(pipeline_with_a_producer_warp) {
    __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
    __shared__ int stages[2][32];
    count_up(data += 192 * B, 192);
    auto role = T < 32 ? cuda::pipeline_role::producer : cuda::pipeline_role::consumer;
    auto pipeline = cuda::make_pipeline(cg::this_thread_block(), &state, role);
    for (int round = 0; round < 6; round++) {
        if (T < 32) {
            pipeline.producer_acquire();
            cuda::memcpy_async(&stages[round % 2][T], data + 32 * round + T, 4, pipeline);
            pipeline.producer_commit();
        } else {
            pipeline.consumer_wait();
            CHECK(stages[round % 2][T / 3] == 32 * round + T / 3);
            pipeline.consumer_release();
        }
    }
}

// 6 x 48: correct
KERNEL(histogram_of_a_cluster, __cluster_dims__(3, 1, 1)) {
    __shared__ int bins[4];
    auto cluster = cg::this_cluster();
    if (T < 4) bins[T] = 0;
    cluster.sync();
    int bin = cluster.thread_rank() % 12;
    atomicAdd(cluster.map_shared_rank(bins, bin / 4) + bin % 4, bin);
    cluster.sync();
    CHECK(bins[T % 4] == 12 * (4 * cluster.block_rank() + T % 4));
}

struct alignas(16) Pair { long long low, high; };

// 2 x 32: correct
KERNEL(counter_of_128_bits) {
    Pair old = {0, 0}, seen;
    while ((seen = atomicCAS((Pair*)data, old, Pair{7, old.high + 1})).high != old.high) old = seen;
    fresh[old.high] = ID;
    CHECK(old.high < 64 && atomicExch((Pair*)flags + ID, old).low == 0);
}
