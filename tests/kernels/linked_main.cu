// With linked_helper.cu, which has a private function and a private variable of the same names.
// nvrtc: -rdc=true

extern __device__ int bias;
__device__ int helper(int x);

extern "C" {
static __device__ volatile int own = 100;
static __device__ __noinline__ int tweak(int x) { return x + own; }
}

extern "C" __global__ void apply(int* out, float x) { *out = tweak(helper(x)) + bias; }
