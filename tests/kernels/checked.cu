// Accesses of every form that debug mode rewrites.
// nvrtc: -lineinfo -arch=compute_80

__global__ void gather(int* out, const int* from, long long shift) { out[threadIdx.x] = from[threadIdx.x + shift] + 100; }
__global__ void through(int** table, int row, int index) { table[row][index] = 7; }

__device__ __noinline__ int swap_with(volatile int* place, int value) {
    int old = *place;
    *place = value;
    return old;
}

// One generic access that reaches shared, local, global and heap memory in turn.
__global__ void everywhere(int* out, bool with_heap) {
    __shared__ int shared[32];
    int local[2] = {1, 2};
    shared[threadIdx.x] = 10;
    int sum = swap_with(shared + threadIdx.x, 0) + swap_with(local + threadIdx.x % 2, 0);
    if (with_heap) {
        int* block = (int*)malloc(4);
        *block = 1000;
        sum += swap_with(block, 0);
        free(block);
    }
    swap_with(out + threadIdx.x, sum);
}

// Copies 16 bytes, of which only `nbytes` are read.
__global__ void copy_some(int4* out, const char* from, int nbytes) {
    __shared__ int4 cell;
    unsigned to = __cvta_generic_to_shared(&cell);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2; cp.async.wait_all;" ::"r"(to), "l"(from), "r"(nbytes) : "memory");
    *out = cell;
}

__global__ void guarded(int* x, int is_on) {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, 0; @p st.global.u32 [%0+-4], 5; @!p red.global.add.u32 [%0], 1; }" ::"l"(x), "r"(is_on));
}

// Needs nearly all the registers that a block of 1,024 threads can have.
__global__ void hungry(float* x, int rounds) {
    float values[52];
#pragma unroll
    for (int i = 0; i < 52; ++i) values[i] = x[i];
    for (int round = 0; round < rounds; ++round) {
#pragma unroll
        for (int i = 0; i < 52; ++i) values[i] = values[i] * values[(i + 1) % 52] + x[64 + round];
    }
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 52; ++i) sum += values[i];
    x[128 + threadIdx.x] = sum;
}
