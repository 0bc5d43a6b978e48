// Kernels for any compiler, with no headers. Each changes x, which has one int for each thread.
// clang_varied.ptx is from:
// clang -S --cuda-device-only -nocudainc -nocudalib --cuda-gpu-arch=sm_70 -O2 varied.cu -o clang_varied.ptx

#ifdef __clang__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define LANE __nvvm_read_ptx_sreg_tid_x()
#define OWN x[__nvvm_read_ptx_sreg_ctaid_x() * 64 + LANE]
#else
#define LANE threadIdx.x
#define OWN x[blockIdx.x * 64 + LANE]
#endif

struct Odd { char tag; double weight; short parts[3]; };
struct Bits { unsigned low : 3, middle : 11; int high : 9; };

__constant__ short primes[6] = {2, 3, 5, 7, 11, 13};
__device__ Odd odd = {'a', 2.5, {1, -2, 3}};
__device__ const char* motto = "pointers";
namespace deep { __device__ long long wide[2][3] = {{1, -2, 3}, {1ll << 40, 5, 6}}; }

__global__ void divide(int* x) { OWN = OWN / 7 + OWN % -13 + unsigned(OWN) / unsigned(LANE + 1); }
__global__ void divide_wide(int* x) { long long v = OWN * 1000003ll; OWN = v / (LANE + 3) % 99991 ^ v >> 35; }
__global__ void narrow(int* x) { signed char a = OWN; unsigned short b = OWN * 31; OWN = a * b + (b >> 3); }
__global__ void rotate(int* x) { unsigned v = OWN, n = LANE % 31 + 1; OWN = v << n | v >> (32 - n); }
__global__ void bit_fields(int* x) { Bits b = {unsigned(OWN), unsigned(OWN >> 2), OWN}; OWN = b.low + b.middle * b.high; }
__global__ void convert(int* x) { OWN = int(OWN / 3.f) + int(double(OWN) * 0.75) + (float(OWN) > 12.5f); }
__global__ void tables(int* x) { OWN = primes[LANE % 6] * motto[OWN & 7] + deep::wide[OWN & 1][LANE % 3] % 1009; }
__global__ void global_struct(int* x) { OWN = int(odd.weight * OWN) + odd.parts[LANE % 3] * odd.tag; }
__global__ void by_value(int* x, char c, Odd given, short s) { OWN += c * s + given.parts[LANE % 3] + int(given.weight); }

__global__ void choose(int* x) {
    switch (OWN & 7) {
        case 0: OWN *= 3; break;
        case 1: OWN -= LANE;
        case 2: OWN ^= 0x55; break;
        case 5: return;
        default: OWN = -OWN;
    }
}

__global__ void sort_locally(int* x) {
    int digits[6], v = OWN * OWN;
    for (int i = 0; i < 6; ++i, v /= 10) {
        int j = i;
        for (; j && digits[j - 1] > v % 10; --j) digits[j] = digits[j - 1];
        digits[j] = v % 10;
    }
    for (int digit : digits) v = v * 10 + digit;
    OWN = v;
}

__global__ void scan(int* x) {
    __shared__ int sums[64];
    sums[LANE] = OWN;
    for (unsigned gap = 1; gap < 64; gap *= 2) {
        __syncthreads();
        int earlier = LANE >= gap ? sums[LANE - gap] : 0;
        __syncthreads();
        sums[LANE] += earlier;
    }
    OWN = sums[LANE];
}

__device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__global__ void recurse(int* x) { OWN = fibonacci(OWN & 7); }

__device__ int negate(int v) { return -v; }
__device__ int square(int v) { return v * v; }
__device__ int (*operations[2])(int) = {negate, square};
__global__ void indirect(int* x) { OWN = operations[OWN & 1](OWN); }

template <class T, int POWER> __global__ void raise(int* x) {
    T v = 1;
    for (int i = 0; i < POWER; ++i) v *= T(OWN % 11);
    OWN = int(v);
}
template __global__ void raise<double, 3>(int*);
template __global__ void raise<unsigned char, 5>(int*);
