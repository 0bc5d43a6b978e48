// Each kernel in this folder is compiled twice: with a mistake, and with FIXED defined.
//
// The comment before a kernel gives its grid and block, and then words that the report of its mistake must
// have. A kernel whose comment says "correct" has no mistake. `data` and `flags` start as zeros, and `fresh`
// has never been written. Each has room for 65,536 integers.

#ifdef FIXED
#define FIX(...) __VA_ARGS__
#define EITHER(wrong, right) right
#else
#define FIX(...)
#define EITHER(wrong, right) wrong
#endif

#define KERNEL(name, ...) extern "C" __global__ void __VA_ARGS__ name(int* data, int* flags, int* fresh)
#define T threadIdx.x
#define B blockIdx.x
#define ID (blockIdx.x * blockDim.x + threadIdx.x)
#define VOLATILE(place) (*(volatile int*)&(place))

__device__ inline void copy_async(int* to, const int* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"(from)
                 : "memory");
}
#define PTX(text) asm volatile(text ::: "memory")
