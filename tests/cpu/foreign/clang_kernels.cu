// The source of clang_*.ptx, at -O0 and -O2:
// clang -S --cuda-device-only -nocudainc -nocudalib --cuda-gpu-arch=sm_70 -O2 clang_kernels.cu -o clang_O2.ptx

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))

struct Pair { int low; long long high; };

__device__ const int offsets[3] = {10, 20, 30};

__device__ __attribute__((noinline)) int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
__device__ __attribute__((noinline)) Pair split(int v) { return {v % 16, v / 16}; }

extern "C" __global__ void mixture(int* x) {
    __shared__ int row[64];
    int thread = __nvvm_read_ptx_sreg_tid_x(), i = __nvvm_read_ptx_sreg_ctaid_x() * 64 + thread;
    Pair parts = split(x[i]);
    row[thread] = parts.low * parts.high + offsets[x[i] % 3] + int(x[i] * 0.5f);
    __syncthreads();
    x[i] = row[63 - thread] + gcd(x[i], 360);
}
