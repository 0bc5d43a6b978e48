// A product of square matrices, and a sum.

constexpr int TILE = 16;

// Launch with blocks of TILE x TILE threads that cover the product.
__global__ void multiply(float* product, const float* left, const float* right, int n) {
    __shared__ float left_tile[TILE][TILE], right_tile[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y;
    int column = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;
    float value = 0;
    for (int start = 0; start < n; start += TILE) {
        left_tile[y][x] = row < n && start + x < n ? left[row * n + start + x] : 0;
        right_tile[y][x] = column < n && start + y < n ? right[(start + y) * n + column] : 0;
        __syncthreads();
        for (int k = 0; k < TILE; ++k) value += left_tile[y][k] * right_tile[k][x];
        __syncthreads();
    }
    if (row < n && column < n) product[row * n + column] = value;
}

// Adds the sum of x to *total. Launch with blocks of 256 threads that cover x.
__global__ void sum(float* total, const float* x, int n) {
    __shared__ float partial[256];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    partial[threadIdx.x] = i < n ? x[i] : 0;
    for (int half = blockDim.x / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    }
    if (threadIdx.x == 0) atomicAdd(total, partial[0]);
}
