// Kernels of different kinds, as people usually write them. debug.py times them with and without checks.
#include <cuda_fp16.h>
#include <mma.h>

__global__ void axpy(float* y, const float* x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}

__global__ void naive_product(float* c, const float* a, const float* b, int n) {
    int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    float sum = 0;
    for (int k = 0; k < n; ++k) sum += a[row * n + k] * b[k * n + column];
    c[row * n + column] = sum;
}

__global__ void tiled_product(float* c, const float* a, const float* b, int n) {
    __shared__ float left[32][32], right[32][32];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 32 + y, column = blockIdx.x * 32 + x;
    float sum = 0;
    for (int start = 0; start < n; start += 32) {
        left[y][x] = a[row * n + start + x];
        right[y][x] = b[(start + y) * n + column];
        __syncthreads();
        for (int k = 0; k < 32; ++k) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}

__global__ void tensor_core_product(float* c, const half* a, const half* b, int n) {
    using namespace nvcuda::wmma;
    int row = (blockIdx.y * blockDim.y + threadIdx.y) * 16, column = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * 16;
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, col_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    fill_fragment(sum, 0);
    for (int k = 0; k < n; k += 16) {
        load_matrix_sync(left, a + row * n + k, n);
        load_matrix_sync(right, b + column * n + k, n);
        mma_sync(sum, left, right, sum);
    }
    store_matrix_sync(c + row * n + column, sum, n, mem_row_major);
}

template <class Combine> __device__ float across_block(float value, Combine combine) {
    __shared__ float partial[32];
    for (int step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, partial[warp]);
    return value;
}

__device__ float block_sum(float value) { return across_block(value, [](float a, float b) { return a + b; }); }

__global__ void softmax(float* out, const float* in, int width) {
    in += (size_t)blockIdx.x * width, out += (size_t)blockIdx.x * width;
    float largest = -1e30f, total = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) largest = fmaxf(largest, in[i]);
    largest = across_block(largest, [](float a, float b) { return fmaxf(a, b); });
    for (int i = threadIdx.x; i < width; i += blockDim.x) total += __expf(in[i] - largest);
    total = block_sum(total);
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = __expf(in[i] - largest) / total;
}

// One warp takes each row.
__global__ void layer_norm(float* out, const float* in, const float* weight, const float* bias, int width) {
    size_t row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    int lane = threadIdx.x % 32;
    in += row * width, out += row * width;
    float mean = 0, variance = 0;
    for (int i = lane; i < width; i += 32) mean += in[i] / width;
    for (int step = 16; step; step /= 2) mean += __shfl_xor_sync(~0u, mean, step);
    for (int i = lane; i < width; i += 32) variance += (in[i] - mean) * (in[i] - mean);
    for (int step = 16; step; step /= 2) variance += __shfl_xor_sync(~0u, variance, step);
    float scale = rsqrtf(variance / width + 1e-5f);
    for (int i = lane; i < width; i += 32) out[i] = (in[i] - mean) * scale * weight[i] + bias[i];
}

__global__ void reduce(float* total, const float* in, int n) {
    extern __shared__ float partial[];
    float sum = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) sum += in[i];
    partial[threadIdx.x] = sum;
    for (int step = blockDim.x / 2; step; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
    }
    if (threadIdx.x == 0) atomicAdd(total, partial[0]);
}

__global__ void transpose(float* out, const float* in, int n) {
    __shared__ float tile[32][33];
    int x = threadIdx.x, y = threadIdx.y;
    for (int j = 0; j < 32; j += 8) tile[y + j][x] = in[(blockIdx.y * 32 + y + j) * n + blockIdx.x * 32 + x];
    __syncthreads();
    for (int j = 0; j < 32; j += 8) out[(blockIdx.x * 32 + y + j) * n + blockIdx.y * 32 + x] = tile[x][y + j];
}

__constant__ float filter[5][5];

__global__ void convolve(float* out, const float* in, int n) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < 2 || y < 2 || x >= n - 2 || y >= n - 2) return;
    float sum = 0;
    for (int j = 0; j < 5; ++j)
        for (int i = 0; i < 5; ++i) sum += filter[j][i] * in[(y + j - 2) * n + x + i - 2];
    out[y * n + x] = sum;
}

__global__ void histogram(unsigned* counts, const unsigned char* in, int n) {
    __shared__ unsigned own[256];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) atomicAdd(&own[in[i]], 1);
    __syncthreads();
    atomicAdd(&counts[threadIdx.x], own[threadIdx.x]);
}

__global__ void sparse_product(float* y, const int* starts, const int* columns, const float* values, const float* x) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    float sum = 0;
    for (int i = starts[row]; i < starts[row + 1]; ++i) sum += values[i] * x[columns[i]];
    y[row] = sum;
}

// Its pointers are loaded from memory, so each thread has to search for their objects.
__global__ void scale_rows(float** rows, float factor, int width) {
    float* row = rows[blockIdx.y];
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < width; i += gridDim.x * blockDim.x) row[i] *= factor;
}
