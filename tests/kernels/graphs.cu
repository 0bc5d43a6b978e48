// Kernels for the tests of graphs and streams.

__global__ void add(int* x, int amount) { x[blockIdx.x * blockDim.x + threadIdx.x] += amount; }

__global__ void note_multiprocessor(int* seen) {
    unsigned id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    seen[id] = 1;
}

__global__ void mixed(double* out, float real, bool truth, long long whole, float2 pair) {
    *out = real + truth + whole + pair.x + pair.y;
}
