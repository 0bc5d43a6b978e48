// Doubles a kept float32 matrix in place, with the runtime API.
//     nvcc -I "$(rawcuda path include)" scale_with_the_runtime.cu -lcuda -o scale && ./scale NAME

#include <rawcuda_keeper.h>

__global__ void twice(float* x, size_t count) {
    size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (i < count) x[i] *= 2;
}

int main(int argc, char** argv) {
    rawcuda_entry matrix;
    if (argc != 2) return fprintf(stderr, "usage: %s NAME\n", argv[0]), 2;
    if (rawcuda_attach(&matrix, argv[1], RAWCUDA_WRITABLE)) return fprintf(stderr, "%s\n", matrix.error), 1;
    if (strcmp(matrix.dtype, "<f4")) return fprintf(stderr, "it holds %s, not float32\n", matrix.dtype), 1;

    size_t count = matrix.nbytes / sizeof(float);
    cudaSetDevice(matrix.device);
    twice<<<count / 256 + 1, 256>>>(static_cast<float*>(matrix.data), count);
    cudaError_t status = cudaDeviceSynchronize();
    printf("doubled %zu values at %p: %s\n", count, matrix.data, cudaGetErrorName(status));
    rawcuda_detach(&matrix);
    return status != cudaSuccess;
}
