// Kernels that wait, fault or ask too much.

// Holds its stream until the host sets *gate.
__global__ void latch(volatile int* gate) { while (!*gate) {} }

__global__ void store(int* out, int value) { *out = value; }
__global__ void copy(int* to, const int* from) { *to = *from; }
__global__ void allocate(void** out) { *out = malloc(16); }

__global__ void greedy(int* out, int index) {
    volatile int stack[120000];
    for (int i = 0; i <= index; ++i) stack[i] = i;
    *out = stack[index];
}
