// Passes a flag in device memory on to a conditional node of a graph, which only a kernel can set.

extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned int value);

__global__ void set_condition(unsigned long long handle, const char* flag, int nbytes) {
    char bits = 0;
#pragma unroll 1
    for (int i = 0; i < nbytes; i++) bits |= flag[i];
    cudaGraphSetConditional(handle, bits != 0);
}
