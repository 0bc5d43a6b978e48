// nvrtc: -arch=compute_90
// Copies one box through shared memory with the tensor memory accelerator.

struct alignas(64) CUtensorMap_st {
    unsigned long long opaque[16];
};

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void load_box(const CUtensorMap_st* map, char* box, unsigned nbytes, int x, int y) {
    __shared__ unsigned long long barrier;
    const unsigned done = shared_address(&barrier);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(done) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(done), "r"(nbytes) : "memory");
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
        ::"r"(shared_address(box)), "l"(map), "r"(x), "r"(y), "r"(done) : "memory");
    // The wait is bounded, so that a wrong count of bytes fails a test and does not hang it.
    for (int tries = 0, arrived = 0; !arrived; tries++) {
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                     : "=r"(arrived) : "r"(done) : "memory");
        if (tries == 1 << 26) __trap();
    }
}

// Writes the box at (x, y) to `out`, just as it lies in shared memory. It is launched with one thread.
__global__ void read_box(const __grid_constant__ CUtensorMap_st map, unsigned nbytes, int x, int y, char* out) {
    __shared__ alignas(1024) char box[8192];
    load_box(&map, box, nbytes, x, y);
    for (int i = 0; i < nbytes; i++) out[i] = box[i];
}

// Copies a matrix with one box for each block, which has one thread.
__global__ void copy_boxes(const __grid_constant__ CUtensorMap_st to, const __grid_constant__ CUtensorMap_st from,
                           unsigned nbytes, int height, int width) {
    __shared__ alignas(1024) char box[8192];
    const int x = blockIdx.x * width, y = blockIdx.y * height;
    load_box(&from, box, nbytes, x, y);
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 ::"l"(&to), "r"(x), "r"(y), "r"(shared_address(box)) : "memory");
}
