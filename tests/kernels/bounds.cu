// Kernels whose pointers come from many places, for the tests of debug mode's bounds and stream races.
// nvrtc: -lineinfo -arch=compute_80

__constant__ int constants[4] = {1, 2, 3, 4}, more_constants[4] = {5, 6, 7, 8};
__device__ int first_global[4], second_global[4];

struct Pair { int count; int *left, *right; };

__global__ void poke(int* x, long long index) { x[index] = 7; }
__global__ void poke_right(Pair pair, long long index) { pair.right[index] = 7; }
__global__ void poke_global(long long index) { first_global[index] = 7; }
__global__ void poke_either(int* a, int* b, bool takes_b) { (takes_b ? b : a)[threadIdx.x] = 7; }
__global__ void poke_before(int* end) { end[-1] = 7; }
__global__ void poke_by_distance(int* a, int* b) { a[(b - a) ^ threadIdx.x] = 7; }
__global__ void poke_by_offset(char** table, size_t offset) { *(int*)(table[0] + offset) = 7; }

__global__ void walk(int* x, int count) {
    for (int* p = x; p != x + count; ++p) *p = 7;
}

__global__ void read_constant(int* out, int index) { *out = constants[index] + more_constants[0]; }

__global__ void read_either_shared(int* out, int index, bool takes_second) {
    __shared__ int first[8], second[8];
    first[threadIdx.x] = 1, second[threadIdx.x] = 2;
    __syncthreads();
    *out = (takes_second ? second : first)[index];
}

__global__ void set_every(int* x, int first, int step, int value) { x[first + threadIdx.x * step] = value; }
__global__ void copy_ints(int* to, const int* from) { to[threadIdx.x] = from[threadIdx.x]; }
__global__ void add_atomically(int* x) { atomicAdd(x, 1); }

__global__ void spin(volatile int* flag, int* x, int index) {
    while (!*flag) {}
    x[index] = 7;
}
