// Kernels with bugs, most of which a GPU lets pass.
// nvrtc: -lineinfo -arch=compute_80

__constant__ int fixed[4];
__device__ int table[4];

__global__ void store(int* x, int shift) { (x + shift)[blockIdx.x * blockDim.x + threadIdx.x] = 1; }
__global__ void load4(int4* to, const char* from) { *to = *(const int4*)from; }
__global__ void count(int* x) { atomicAdd(x + threadIdx.x, 1); }
__global__ void past_a_global(int i) { table[i] = 1; }
__global__ void to_a_constant() { asm volatile("st.u32 [%0], 1;" ::"l"(fixed)); }

__global__ void past_shared(int* out, int i) {
    __shared__ int first[8], second[8];
    extern __shared__ int dynamic[];
    first[threadIdx.x] = second[threadIdx.x] = 1;
    __syncthreads();
    *out = i < 100 ? first[i] + second[0] : dynamic[i - 100];
}

__global__ void past_local(int* out, int i) {
    volatile int own[8];
    own[i] = 1;
    *out = own[0];
}

__global__ void misuse_heap(int* out, int how) {
    int* block = (int*)malloc(16);
    if (how == 1 || how == 2) free(block);
    if (how == 2) free(block);
    *out = ((volatile int*)block)[how ? 0 : 4];
}

__global__ void skip_barrier(int* out) {
    if (threadIdx.x < 16) __syncthreads();
    out[threadIdx.x] = 1;
}

__global__ void uneven_loop(int* out, int n) {
    int i = threadIdx.x;
    for (; i < n; i += blockDim.x) __syncthreads();
    out[threadIdx.x] = i;
}

__global__ void two_barriers() {
    if (threadIdx.x < 32) asm volatile("bar.sync 0; // one");
    else asm volatile("bar.sync 0; // another");
}

__global__ void crossed_waits() {
    if (threadIdx.x % 2) __syncwarp();
    else __syncthreads();
}

__device__ __noinline__ int depth(volatile int* x) { return *x ? depth(x) * 3 + *x : 0; }
__global__ void endless_recursion(int* x) { *x = depth(x); }
__global__ void call(void (*function)()) { function(); }
__global__ void trap() { __trap(); }

__global__ void copy_without_waiting(int* x) {
    __shared__ int cell;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"((unsigned)__cvta_generic_to_shared(&cell)), "l"(x));
    x[1] = *(volatile int*)&cell;
}

__global__ void fetch(float* out, unsigned long long texture) {
    asm("{ .reg .f32 t; tex.a1d.v4.f32.s32 {%0, t, t, t}, [%1, {0, 0}]; }" : "=f"(*out) : "l"(texture));
}
