// Accesses that leave their own object and land in another, and correct ones whose origin is hard to follow.

#include "pairs.h"

// The compiler cannot know this distance, and the checks see only an integer.
#define DISTANCE(from, to) (VOLATILE(flags[1]) = (to) - (from), VOLATILE(flags[1]))

__device__ int first_global[4], second_global[4];
__constant__ int first_constant[4] = {1}, second_constant[4] = {2};

// 1 x 1: past the end of
KERNEL(into_another_buffer) { EITHER(data[DISTANCE(data, fresh)], fresh[0]) = 1; }

// 1 x 1: global 'first_global'
KERNEL(into_another_global) { first_global[DISTANCE(first_global, EITHER(second_global, first_global))] = 1; }

// 1 x 1: global 'first_constant'
KERNEL(into_another_constant) {
    data[0] = first_constant[DISTANCE(first_constant, EITHER(second_constant, first_constant))];
}

// 1 x 1: ::first
KERNEL(into_another_shared_variable) {
    __shared__ int first[4], second[4];
    VOLATILE(first[DISTANCE(first, EITHER(second, first))]) = 1;
    VOLATILE(second[0]) = 1;
}

// 1 x 8: a local variable (32 bytes
KERNEL(into_another_local_array) {
    int first[8], second[8];
    for (int i = 0; i < 8 + flags[0]; ++i) first[i] = second[7 - i] = i;
    data[T] = first[T + EITHER(1, 0)] + second[T];
}

// 1 x 1: past the end of a block from a kernel's malloc (16 bytes
KERNEL(into_another_heap_block) {
    int *first = (int*)malloc(16), *second = (int*)malloc(32);
    VOLATILE(first[DISTANCE(first, EITHER(second, first))]) = 1;
}

__device__ __noinline__ int* advance(int* pointer, int count) { return pointer + count; }

// 1 x 1: past the end of
KERNEL(through_a_call) { *advance(data, DISTANCE(data, EITHER(fresh, data))) = 1; }

// 1 x 1: past the end of
KERNEL(through_local_memory) {
    int* pointers[4] = {fresh, data, fresh, fresh};
    pointers[flags[0] + 1][DISTANCE(data, EITHER(fresh, data))] = 1;
}

// 1 x 32: correct
KERNEL(buffers_that_swap) {
    int *from = T & 1 ? data : flags, *to = T & 1 ? flags : data;
    for (int round = 0; round < 3 + flags[100]; ++round) {
        to[T] = from[T] + 1;
        int* other = from;
        from = to, to = other;
    }
}

// 1 x 32: correct
KERNEL(difference_of_two_pointers) {
    long long distance;
    asm volatile("sub.s64 %0, %1, %2;" : "=l"(distance) : "l"(fresh), "l"(data));
    ((int*)((char*)data + distance))[T] = 1;
}

// 1 x 32: correct
KERNEL(pointer_from_memory) {
    ((int* volatile*)data)[T] = fresh + T;
    *((int* volatile*)data)[T] = 1;
}

// 1 x 32: correct
KERNEL(pointers_mixed_by_bits) {
    size_t mixed;
    asm volatile("xor.b64 %0, %1, %2;" : "=l"(mixed) : "l"(fresh), "l"(data));
    ((int*)((size_t)data ^ mixed))[T] = 1;
    *(int*)((char*)flags + ((size_t)(data + T) & 127)) = 1;
}

// 1 x 32: correct
KERNEL(pointer_that_leaves_and_returns) {
    int* far = advance(data, 1 << 30);
    far[(int)T - (1 << 30)] = 1;
}
