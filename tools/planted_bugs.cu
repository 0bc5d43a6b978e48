// Kernels with one bug each, or that bugs_caught.py launches wrongly.

__constant__ int table[8], next_table[8];

__global__ void store(int* x, long long shift) { x[threadIdx.x + shift] = 1; }
__global__ void copy(int* to, const int* from) { to[threadIdx.x] = from[threadIdx.x]; }
__global__ void past_constant(int* out, int i) { *out = table[i] + next_table[0]; }

__global__ void past_shared(int* out, int i) {
    __shared__ volatile int first[8], second[8];
    first[0] = second[0] = 0;
    first[i] = 1;
    *out = first[0] + second[0];
}

__global__ void past_local(int* out, int i) {
    volatile int own[8];
    own[0] = 0;
    own[i] = 1;
    *out = own[0];
}

__global__ void misuse_heap(int* out, bool frees) {
    volatile int* block = (int*)malloc(16);
    block[0] = 1;
    if (frees) free((void*)block);
    *out = block[frees ? 0 : 4];
}

__global__ void reverse_without_barrier(int* x) {
    __shared__ int staged[64];
    staged[threadIdx.x] = threadIdx.x;
    x[threadIdx.x] = staged[63 - threadIdx.x];
}

__global__ void shift_without_syncwarp(int* x) {
    __shared__ int staged[32];
    staged[threadIdx.x] = threadIdx.x;
    x[threadIdx.x] = staged[threadIdx.x ^ 1];
}

__global__ void count_without_atomics(int* x) { *x += blockIdx.x + 1; }

__global__ void publish_without_fence(int* data, int* flag) {
    if (blockIdx.x == 0) {
        data[0] = 1;
        atomicExch(flag, 1);
    } else {
        while (!atomicAdd(flag, 0)) {}
        data[1] = ((volatile int*)data)[0];
    }
}

__global__ void uneven_barriers(int* out, int n) {
    int i = threadIdx.x;
    for (; i < n; i += blockDim.x) __syncthreads();
    out[threadIdx.x] = i;
}

__global__ void shuffle_outside_mask(int* out) { out[threadIdx.x] = __shfl_sync(0xffff, threadIdx.x, 0); }

__global__ void read_fresh_shared(int* out) {
    __shared__ volatile int fresh[32];
    out[threadIdx.x] = fresh[threadIdx.x];
}
