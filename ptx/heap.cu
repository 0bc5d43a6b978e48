// Copies to and from memory that a kernel got from malloc, which the driver's own copies refuse.

__global__ void copy_bytes(char* to, const char* from, size_t count) {
    size_t threads = (size_t)gridDim.x * blockDim.x;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) to[i] = from[i];
}
