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

// The same idea with many matrices: a global struct of pointers.
struct Traits {
    const float* columns[COLUMNS];
    int rows;
};

__constant__ Traits traits;

__global__ void sum_traits(float* sums) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= traits.rows) return;
    float sum = 0;
    for (int column = 0; column < COLUMNS; ++column) sum += traits.columns[column][row];
    sums[row] = sum;
}

// And with memory that a kernel allocates for itself.
__device__ int* squares;

__global__ void make_squares(int count) {
    squares = (int*)malloc(count * sizeof(int));
    for (int i = 0; squares && i < count; ++i) squares[i] = i * i;
}
