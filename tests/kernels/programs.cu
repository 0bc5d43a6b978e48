// Ordinary CUDA, a feature or two in each kernel. Both drivers must compute what the tests expect.
// nvrtc: -arch=compute_80

#ifndef __CUDACC_RTC__
#include <cassert>
#include <cstdio>
#endif

#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)

__global__ void coordinates(int* out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int i = block * blockDim.x * blockDim.y * blockDim.z + thread;
    out[i] = 2 * i + (__shfl_sync(__activemask(), thread, 0) == thread / 32 * 32);
}

__global__ void collatz(int* x) {
    int steps = 0;
    for (long long n = x[THREAD]; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
    x[THREAD] = steps;
}

__global__ void tangled(int* x) {
    int v = x[THREAD], sum = 0;
    for (int i = 0; i < v % 7; ++i) {
        if (i == 2) continue;
        for (int j = 0; j < 5; ++j) {
            if (i * j == 6 && v % 2) goto done;
            switch ((v + j) % 5) {
                case 0: sum += 3; break;
                case 1: sum ^= 5;
                case 2: sum *= 2; break;
                default: sum -= i;
            }
        }
    }
done:
    x[THREAD] = sum;
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__global__ void recursion(int* x) { x[THREAD] = fibonacci(x[THREAD] % 9); }

__device__ __noinline__ int twice(int v) { return 2 * v; }
__device__ __noinline__ int square(int v) { return v * v; }
__device__ int (*functions[2])(int) = {twice, square};
__global__ void function_pointers(int* x) { x[THREAD] = functions[x[THREAD] % 2](x[THREAD]); }

struct Shape { __device__ virtual int area() const = 0; };
struct Square : Shape { int side; __device__ Square(int s) : side(s) {} __device__ int area() const { return side * side; } };
struct Line : Shape { __device__ int area() const { return 0; } };
__global__ void virtual_calls(int* x) {
    Shape* shape = x[THREAD] % 3 ? (Shape*)new Square(x[THREAD]) : new Line;
    x[THREAD] = shape->area();
    free(shape);
}

struct Mixed { char tag; double weight; short parts[3]; };
__device__ __noinline__ Mixed changed(Mixed m, int which) { m.parts[which] += m.tag, m.weight *= 2; return m; }
__global__ void structs_by_value(int* x) {
    Mixed m = changed({3, 1.0 * x[THREAD], {10, 20, 30}}, x[THREAD] % 3);
    x[THREAD] = m.weight + m.parts[1];
}

__global__ void local_sort(int* x) {
    int values[8], v = x[THREAD];
    for (int i = 0; i < 8; ++i) {
        int j = i, next = v * (i + 3) % 17;
        for (; j > 0 && values[j - 1] > next; --j) values[j] = values[j - 1];
        values[j] = next;
    }
    x[THREAD] = values[v % 8];
}

__constant__ short primes[5] = {2, 3, 5, 7, 11};
__device__ const char* words[2] = {"zero", "one"};
__global__ void tables(int* x) { x[THREAD] = primes[x[THREAD] % 5] * words[x[THREAD] % 2][1]; }

__device__ __noinline__ void add_to(int* place, int v) { *place += v; }
__global__ void generic_addresses(int* x) {
    __shared__ int common[64];
    int own = 100, v = x[THREAD];
    common[threadIdx.x] = 200;
    int* place = v % 3 == 0 ? &own : v % 3 == 1 ? &common[threadIdx.x] : &x[THREAD];
    add_to(place, v);
    x[THREAD] = *place + 1000 * __isShared(place) + 10000 * __isGlobal(place);
}

__global__ void scan(int* x) {
    extern __shared__ int row[];
    row[threadIdx.x] = x[THREAD];
    for (int step = 1; step < blockDim.x; step *= 2) {
        __syncthreads();
        int left = threadIdx.x >= step ? row[threadIdx.x - step] : 0;
        __syncthreads();
        row[threadIdx.x] += left;
    }
    x[THREAD] = row[threadIdx.x];
}

__global__ void early_return(int* x) {
    __shared__ int row[64];
    if (threadIdx.x >= 40) return;
    row[threadIdx.x] = x[THREAD];
    __syncthreads();
    x[THREAD] = row[39 - threadIdx.x];
}

__global__ void uneven_blocks(int* x) {
    int total = 0;
    for (int i = 0; i <= blockIdx.x; ++i) total += __syncthreads_count(x[THREAD] % (i + 2) == 0);
    x[THREAD] = total;
}

__global__ void named_barriers(int* x) {
    __shared__ int row[32];
    if (threadIdx.x >= 32) {
        row[threadIdx.x - 32] = x[THREAD];
        asm volatile("bar.arrive 1, 64;" ::: "memory");
    } else {
        asm volatile("bar.sync 1, 64;" ::: "memory");
        x[THREAD] = row[threadIdx.x];
    }
}

__global__ void warp_sums(int* x) {
    int v = x[THREAD];
    for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
    x[THREAD] = v;
}

__global__ void shuffles_in_branches(int* x) {
    int v = x[THREAD];
    if (v % 2) asm volatile("shfl.sync.bfly.b32 %0, %0, 1, 31, -1; // odd" : "+r"(v));
    else asm volatile("shfl.sync.bfly.b32 %0, %0, 1, 31, -1; add.s32 %0, %0, 1000;" : "+r"(v));
    x[THREAD] = v;
}

__global__ void groups(int* x) {
    unsigned alike = __match_any_sync(~0u, x[THREAD] % 3);
    x[THREAD] = __reduce_max_sync(alike, x[THREAD]);
}

__global__ void vectors(int* x) {
    int4* quads = (int4*)x + blockIdx.x * 16;
    if (threadIdx.x < 16) {
        int4 q = quads[threadIdx.x];
        quads[threadIdx.x] = make_int4(q.w, q.z, q.y, q.x);
    }
}

__global__ void async_copies(int* x) {
    __shared__ __align__(16) int tile[2][64];
    for (int half = 0; half < 2; ++half) {
        unsigned to = __cvta_generic_to_shared(&tile[half][threadIdx.x]);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(&x[THREAD]), "r"(half ? 1 : 4));
        asm volatile("cp.async.commit_group;");
    }
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    int first = tile[0][63 - threadIdx.x];
    asm volatile("cp.async.wait_all;" ::: "memory");
    x[THREAD] = first + tile[1][threadIdx.x];
}

__global__ void wide_integers(int* x) {
    unsigned long long v = 0x9E3779B97F4A7C15 * x[THREAD];
    x[THREAD] = (__umul64hi(v, v) / 1000003 + __popcll(v) + __vabsdiffu4(x[THREAD], 0x40)) % 100000;
}

struct Node { Node* next; int value; };
__global__ void lists(int* x) {
    Node* head = nullptr;
    for (int i = 0; i < x[THREAD] % 4; ++i) head = new Node{head, x[THREAD] + i};
    int sum = 0;
    while (Node* node = head) sum += node->value, head = node->next, delete node;
    x[THREAD] = sum;
}

__global__ void histogram(int* counts, float* total, unsigned* wraps, const int* x, int n) {
    for (int i = THREAD; i < n; i += gridDim.x * blockDim.x) {
        atomicAdd(&counts[x[i] % 2 ? 0 : x[i] % 100], 1);
        atomicAdd(total, x[i] % 4);
        atomicInc(wraps, 99);
    }
}

__global__ void tickets(int* counter, int* out) { out[atomicAdd(counter, 1)] = THREAD; }

__global__ void spin_lock(int* lock, volatile int* count) {
    while (atomicCAS(lock, 0, 1)) {}
    *count = *count + 1;
    __threadfence();
    atomicExch(lock, 0);
}

// Each thread waits for the one after it.
__global__ void relay(volatile int* turn, int* order) {
    while (*turn != blockDim.x * gridDim.x - 1 - THREAD) {}
    order[*turn] = THREAD;
    __threadfence();
    *turn = *turn + 1;
}

template <typename T>
__global__ void mathematics(T* out, const T* x) {
    T v = x[THREAD], *row = out + 10 * THREAD;
    row[0] = sin(v), row[1] = cos(v * 1024 * 1024), row[2] = exp(v), row[3] = log(v), row[4] = pow(v, T(2.5));
    row[5] = tanh(v), row[6] = 1 / sqrt(v), row[7] = atan2(v, T(3)), row[8] = fmod(v, T(0.75)), row[9] = round(v);
}
template __global__ void mathematics(float*, const float*);
template __global__ void mathematics(double*, const double*);

__global__ void print(const char* text) {
    printf("%d|%5u|%-4x|%#o|%lld|%c|%s|%.2s|%8.3f|%g|%e|%%|%p\n", -1, 2u, 255, 8, -5000000000ll, 'a', text, "xyz", 3.14159f,
           1e10, 0.5, (void*)16);
}

__global__ void check(int limit) { assert(threadIdx.x < limit); }
__global__ void too_greedy(int* out) { *out = malloc(1 << 30) == nullptr; }
