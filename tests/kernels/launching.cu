// Kernels that need more than a grid and a block.
// nvrtc: -arch=compute_90

__global__ void iota(int* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = i;
}

__global__ void through_shared(int* out, int last) {
    extern __shared__ volatile int cells[];
    cells[last] = last;
    *out = cells[last];
}

__global__ void rank_in_cluster(unsigned* out) { asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.x])); }

// Lets the next kernel start, and waits a while for a sign of it. It then stores 2 if there was one, or else 1.
__global__ void lead(volatile int* cells) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (int i = 0; i < 200000 && !cells[0]; ++i) {}
    cells[1] = 1 + cells[0];
}

__global__ void follow(volatile int* cells) {
    cells[0] = 1;
    asm volatile("griddepcontrol.wait;");
    cells[2] = cells[1];
}

struct alignas(64) TensorMap { char bytes[128]; };

// Has the tensor memory accelerator fetch a tile of 4 x 8 values.
__global__ void fetch_tile(float* out, const __grid_constant__ TensorMap map, int column, int row) {
    __shared__ alignas(128) float tile[32];
    __shared__ unsigned long long barrier;
    unsigned to = __cvta_generic_to_shared(tile), done = __cvta_generic_to_shared(&barrier);
    asm volatile(R"({
        .reg .pred has_arrived;
        mbarrier.init.shared.b64 [%1], 1;
        fence.proxy.async.shared::cta;
        mbarrier.arrive.expect_tx.shared.b64 _, [%1], 128;
        cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4}], [%1];
    again:
        mbarrier.try_wait.parity.shared.b64 has_arrived, [%1], 0;
        @!has_arrived bra again;
    })" ::"r"(to), "r"(done), "l"(&map), "r"(column), "r"(row) : "memory");
    for (int i = 0; i < 32; ++i) out[i] = tile[i];
}
