// Values that were never written, and the warp instructions that make such values.

#include "pairs.h"

// 1 x 32: stores an uninitialised value
KERNEL(copied) { data[T] = EITHER(fresh, flags)[T]; }

// 70 x 512: thread (511, 0, 0), at
KERNEL(one_element_short) {
    if (ID < 70 * 512 - EITHER(1, 0)) fresh[ID] = 1;
    __syncthreads();
    data[ID] = 2 * fresh[ID] + 1;
}

// 1 x 32: a branch depends on an uninitialised value
KERNEL(branched_on) {
    FIX(fresh[T] = T; __syncwarp());
    for (int i = 0; i < fresh[T ^ 1]; ++i) atomicAdd(&data[i], 1);
}

// 1 x 32: the address of its write depends on an uninitialised value
KERNEL(used_as_an_index) { data[T + (EITHER(fresh, flags)[T] & 64)] = 1; }

// 1 x 32: stores an uninitialised value
KERNEL(added_to) {
    FIX(if (T == 0) fresh[0] = 0; __syncwarp());
    atomicAdd(fresh, 1);
}

// 2 x 64: into shared variable
KERNEL(shared_sum) {
    __shared__ int cells[64];
    if (T < EITHER(60, 64)) cells[T] = T;
    for (int half = 32; half; half /= 2) {
        __syncthreads();
        if (T < half) cells[T] += cells[T + half];
    }
    if (T == 0) data[B] = cells[0];
}

// 1 x 32: into shared variable
KERNEL(shared_bins) {
    __shared__ int bins[4];
    FIX(if (T < 4) bins[T] = 0);
    __syncthreads();
    atomicAdd(&bins[T % 4], 1);
    __syncthreads();
    if (T < 4) data[T] = bins[T];
}

// 1 x 32: in the thread's local memory
KERNEL(local_array) {
    int values[16];
    for (int i = 0; i < EITHER(15, 16) + flags[0]; ++i) values[i] = i;
    data[T] = values[T % 16];
}

__device__ __noinline__ int pick(int count, int index) {
    int values[8];
    for (int i = 0; i < count; ++i) values[i] = i;
    return values[index];
}

// 1 x 8: in the thread's local memory
KERNEL(left_by_an_earlier_call) { data[T] = pick(8 + flags[0], T) + pick(EITHER(7, 8) + flags[0], T); }

__device__ __noinline__ int choose(int first, int second, bool takes_first) { return takes_first ? first : second; }

// 1 x 32: was never written
KERNEL(through_a_call) { data[T] = choose(fresh[T], 1, flags[0] == EITHER(0, 1)); }

// 1 x 32: a block from a kernel's malloc
KERNEL(from_malloc) {
    int* block = (int*)malloc(8);
    block[flags[0]] = 1;
    data[T] = block[flags[1] + EITHER(1, 0)];
    free(block);
}

// 1 x 32: was never written
KERNEL(through_a_copy) {
    __shared__ int cells[32];
    copy_async(&cells[T], T < 16 ? &flags[T] : &fresh[T]);
    PTX("cp.async.wait_all;");
    if (T < EITHER(17, 16)) data[T] = cells[T];
}

// 1 x 32: was never written
KERNEL(through_a_shuffle) {
    int value = (T < 16 ? flags : fresh)[T];
    data[T] = __shfl_sync(~0u, value, EITHER(16, 15));
}

// 1 x 32: was never written
KERNEL(through_a_ballot) { data[T] = __ballot_sync(~0u, (T < 16 ? flags : fresh)[T] > 0) & EITHER(0x1FFFF, 0xFFFF); }

// 1 x 32: was never written
KERNEL(through_a_vote) { data[T] = __any_sync(0xFFFFu << (T & 16), (T < 16 ? flags : fresh)[T] > 0) * (T < EITHER(17, 0)); }

// 1 x 32: stores an uninitialised value
KERNEL(times_zero) {
    float scale = flags[0], old = ((float*)fresh)[T];
    ((float*)data)[T] = EITHER(scale * old, scale ? scale * old : 0) + 1;
}

// 1 x 32: stores an uninitialised value
KERNEL(unused_lanes_of_a_vector) {
    fresh[4 * T] = 1;
    int4 loaded;
    asm volatile("ld.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(loaded.x), "=r"(loaded.y), "=r"(loaded.z), "=r"(loaded.w)
                 : "l"(fresh + 4 * T)
                 : "memory");
    ((int2*)data)[T] = make_int2(loaded.x, 3 * EITHER(loaded.y, loaded.x));
}

// 1 x 32: stores an uninitialised value
KERNEL(bit_field) {
    VOLATILE(fresh[T]) = VOLATILE(fresh[T]) & ~7 | 5;
    data[T] = (VOLATILE(fresh[T]) & EITHER(15, 7)) * 3;
}

struct __align__(8) Padded {
    char tag;
    int value;
};

// 1 x 32: correct
KERNEL(structure_with_padding) {
    Padded* built = (Padded*)fresh;
    built[T].tag = 1, built[T].value = 2;
    __syncwarp();
    ((long long*)data)[T] = ((long long*)built)[T ^ 1];
    __syncwarp();
    flags[T] = ((Padded*)data)[T ^ 2].tag;
}

// 1 x 32: its source lane had exited
KERNEL(shuffle_from_a_lane_that_has_exited) {
    if (T >= 20) return;
    int sum = 1;
    for (int step = 16; step; step /= 2) {
        int other = __shfl_down_sync(0xFFFFF, sum, step);
        if (EITHER(true, T + step < 20)) sum += other;
    }
    if (T == 0) data[0] = sum;
}

// 1 x 32: it is lane 16 of its warp, and runs a warp instruction whose mask 0x0000ffff leaves it out
KERNEL(lane_outside_its_mask) {
    if (T < EITHER(17, 16)) data[T] = __ballot_sync(0xFFFF, T & 1);
}
