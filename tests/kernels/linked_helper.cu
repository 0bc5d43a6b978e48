// nvrtc: -rdc=true

__device__ int bias = 1000;

extern "C" {
static __device__ volatile int own = 3;
static __device__ __noinline__ int tweak(int x) { return x * own; }
}

__device__ int helper(int x) { return tweak(x); }
