// Globals and kernels with every sort of name.

struct Settings { float* samples; int count; float gain; int* flags; };

__device__ int counter = 7;
__device__ double ratio;
__constant__ float weights[4] = {1, 2, 3, 4};
__managed__ int shared_with_host = 5;
__device__ float* current;
__device__ float* previous;
__device__ float* spare;
__device__ float* table[3];
__device__ Settings settings;
__device__ Settings preset = {nullptr, 2, 0.5f, &counter};
static __device__ int hidden = 11;

namespace sim {
__device__ float coeff = 1.5f;
namespace inner { __device__ int depth = 2; }
}
namespace other { __device__ float coeff = 2.5f; }
namespace { __device__ int nameless = 13; }

template <typename T> __device__ T zero_of;
template __device__ int zero_of<int>;

__global__ void report(float* out) {
    out[0] = counter, out[1] = ratio, out[2] = weights[threadIdx.x + 2], out[3] = shared_with_host;
    out[4] = hidden++, out[5] = sim::coeff, out[6] = nameless++, out[7] = zero_of<int>;
}

__global__ void bump() { ++counter, ++shared_with_host; }
__global__ void add_to_current(float amount) { current[threadIdx.x] += amount; }
__global__ void apply_settings() { settings.samples[settings.count] *= settings.gain; }
__global__ void swap_pointers() { float* was = current; current = previous, previous = was; }
__global__ void stash() { spare = current; }
__global__ void advance(int steps) { current += steps; }
__global__ void forget() { current = nullptr; }

__global__ void overloaded(int* out) { *out = 1; }
__global__ void overloaded(float* out) { *out = 2; }
namespace sim { __global__ void tick(int* out) { *out = 3; } }
