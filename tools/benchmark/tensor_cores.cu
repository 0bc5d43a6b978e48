// Products of square fp16 matrices on the tensor cores, in the two ways that programs usually write them.

#include <mma.h>

using namespace nvcuda;

// Each warp computes a 16 x 16 tile, straight from global memory. A block of 128 threads has four of them.
extern "C" __global__ void with_wmma(float* c, const half* a, const half* b, int n) {
    int row = 32 * blockIdx.y + 16 * (threadIdx.x / 64), column = 32 * blockIdx.x + 16 * (threadIdx.x / 32 % 2);
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> right;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum;
    wmma::fill_fragment(sum, 0);
    for (int k = 0; k < n; k += 16) {
        wmma::load_matrix_sync(left, a + row * n + k, n);
        wmma::load_matrix_sync(right, b + k * n + column, n);
        wmma::mma_sync(sum, left, right, sum);
    }
    wmma::store_matrix_sync(c + row * n + column, sum, n, wmma::mem_row_major);
}

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// This has the same tiles, but goes through shared memory, `ldmatrix` and `mma.sync`, as Triton's kernels do.
extern "C" __global__ void with_mma(float* c, const half* a, const half* b, int n) {
    __shared__ alignas(16) half left[32][32], right[32][32];
    int lane = threadIdx.x % 32, row = 16 * (threadIdx.x / 64), column = 16 * (threadIdx.x / 32 % 2);
    int y = threadIdx.x / 4, x = threadIdx.x % 4 * 8;
    float sums[2][4] = {};
    for (int start = 0; start < n; start += 32) {
        *(int4*)&left[y][x] = *(const int4*)&a[(32 * blockIdx.y + y) * n + start + x];
        *(int4*)&right[y][x] = *(const int4*)&b[(start + y) * n + 32 * blockIdx.x + x];
        __syncthreads();
        for (int k = 0; k < 32; k += 16) {
            unsigned p[4], q[4];
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                         : "r"(shared_address(&left[row + lane % 16][k + lane / 16 * 8])) : "memory");
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                         : "r"(shared_address(&right[k + lane % 16][column + lane / 16 * 8])) : "memory");
            for (int i = 0; i < 2; i++)
                asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                             "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                             : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
                             : "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]), "r"(q[2 * i]), "r"(q[2 * i + 1]));
        }
        __syncthreads();
    }
    c += (32 * blockIdx.y + row + lane / 4) * n + 32 * blockIdx.x + column + lane % 4 * 2;
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < 4; j++) c[j / 2 * 8 * n + 8 * i + j % 2] = sums[i][j];
}
