// Correct kernels of different kinds, on which the benchmark times the CPU driver's checks.

#define ID (blockIdx.x * blockDim.x + threadIdx.x)
#define ROW (blockIdx.y * blockDim.y + threadIdx.y)

extern "C" __global__ void plain_product(float* product, const float* left, const float* right, int n) {
    float value = 0;
    for (int k = 0; k < n; ++k) value += left[ROW * n + k] * right[k * n + ID];
    product[ROW * n + ID] = value;
}

extern "C" __global__ void stencil(float* out, const float* in, int n) {
    int at = ROW * n + ID;
    if (ROW > 0 && ROW < n - 1 && ID > 0 && ID < n - 1)
        out[at] = in[at - n] + in[at - 1] - 4 * in[at] + in[at + 1] + in[at + n];
}

extern "C" __global__ void transpose(float* out, const float* in, int n) {
    __shared__ float tile[16][17];
    tile[threadIdx.y][threadIdx.x] = in[ROW * n + ID];
    __syncthreads();
    out[(blockIdx.x * 16 + threadIdx.y) * n + blockIdx.y * 16 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}

extern "C" __global__ void histogram(int* counts, const int* keys) { atomicAdd(&counts[keys[ID]], 1); }

extern "C" __global__ void warp_scan(int* out, const int* in) {
    __shared__ int sums[256];
    int sum = in[ID];
    for (int step = 1; step < 32; step *= 2) {
        sums[threadIdx.x] = sum;
        __syncwarp();
        if (threadIdx.x % 32 >= step) sum += sums[threadIdx.x - step];
        __syncwarp();
    }
    out[ID] = sum;
}

__device__ float block_sum(float value) {
    __shared__ float sums[256];
    sums[threadIdx.x] = value;
    for (int half = 128; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    __syncthreads();
    return sums[0];
}

extern "C" __global__ void last_block_sum(float* total, volatile float* partial, int* finished, const float* x) {
    float sum = block_sum(x[ID]);
    if (threadIdx.x == 0) partial[blockIdx.x] = sum;
    __threadfence();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(finished, 1) == gridDim.x - 1)) return;
    sum = 0;
    for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) sum += partial[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *total = sum;
}

extern "C" __global__ void locked_bins(int* counts, int* locks, const int* keys) {
    int bin = keys[ID];
    while (atomicCAS(&locks[bin], 0, 1) != 0) {}
    __threadfence();
    counts[bin] += 1;
    __threadfence();
    atomicExch(&locks[bin], 0);
}

__device__ void synchronize_grid(int* arrivals, int round) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        atomicAdd(arrivals, 1);
        while (*(volatile int*)arrivals < round * gridDim.x) {}
        __threadfence();
    }
    __syncthreads();
}

// Launch this cooperatively. In each round, every thread reads what a thread of the next block wrote.
extern "C" __global__ void diffuse(float* x, int* arrivals, int rounds) {
    int n = gridDim.x * blockDim.x;
    for (int round = 0; round < rounds; ++round) {
        const float* old = x + round % 2 * n;
        x[(round + 1) % 2 * n + ID] = (old[ID] + old[(ID + blockDim.x) % n]) / 2;
        synchronize_grid(arrivals, round + 1);
    }
}

extern "C" __global__ void row_sums(float* sums, const float4* rows) {
    float4 part = rows[ID];
    float sum = part.x + part.y + part.z + part.w;
    for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) sums[ID / 32] = sum;
}
