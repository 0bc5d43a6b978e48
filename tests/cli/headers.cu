// Uses a header from each package that the extra `nvrtc` installs.
#include <cooperative_groups.h>
#include <cuda/std/array>
#include <cuda_fp16.h>
#include <mma.h>

__device__ int start;

__global__ void count(int* out) {
    cuda::std::array<int, 2> steps{1, 10};
    auto block = cooperative_groups::this_thread_block();
    block.sync();
    out[block.thread_rank()] = start + steps[1] * block.thread_rank() + int(__half(steps[0]));
}
