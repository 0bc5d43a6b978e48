// A matrix that the kernels reach through a module global, and so need not be passed.

constexpr int COLUMNS = 20;

__device__ float* population;

namespace sim {
__constant__ float increment;
}

// One thread a row. `pitch` is in elements.
extern "C" __global__ void step(int rows, size_t pitch) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    for (int column = 0; column < COLUMNS; ++column) population[row * pitch + column] += sim::increment;
}
