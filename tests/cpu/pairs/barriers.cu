// Races that a barrier, a __syncwarp or a wait for a cp.async prevents.

#include "pairs.h"

// 2 x 64: no __syncthreads()
KERNEL(read_after_write) {
    __shared__ int cells[64];
    cells[T] = T;
    FIX(__syncthreads());
    data[ID] = cells[T ^ 32];
}

// 2 x 64: no __syncthreads()
KERNEL(write_after_read) {
    __shared__ int cells[64];
    cells[T] = T;
    __syncthreads();
    data[ID] = cells[T ^ 32];
    FIX(__syncthreads());
    VOLATILE(cells[T]) = 0;
}

// 1 x 64: no __syncthreads()
KERNEL(write_after_write) {
    if (T == 40) data[0] = 1;
    FIX(__syncthreads());
    if (T == 3) data[flags[0]] = 2;
}

// 1 x 96: no __syncthreads()
KERNEL(write_after_many_reads) {
    int seen = data[0];
    FIX(__syncthreads());
    if (T == 95) data[0] = 1;
    flags[T] = seen;
}

// 1 x 64: no __syncthreads()
KERNEL(syncwarp_between_warps) {
    data[T] = T;
    EITHER(__syncwarp(), __syncthreads());
    flags[T] = data[T ^ 32];
}

// 3 x 64: no __syncthreads()
KERNEL(blocks_in_different_phases) {
    __shared__ int cells[64];
    for (int round = 0; round < 2 * B; ++round) {
        cells[T] = round;
        __syncthreads();
        data[ID] += cells[T ^ 32];
        FIX(__syncthreads());
    }
}

// 1 x 64: no __syncwarp()
KERNEL(within_a_warp) {
    data[T] = T;
    FIX(__syncwarp());
    flags[T] = data[T ^ 1];
}

// 1 x 32: no __syncwarp()
KERNEL(shuffle_is_no_barrier) {
    data[T] = T;
    int other = __shfl_xor_sync(~0u, T, 1);
    FIX(__syncwarp());
    flags[T] = data[other];
}

// 1 x 32: no __syncwarp()
KERNEL(read_is_over_at_a_shuffle) {
    int sum = data[T ^ 1];
    FIX(sum += __shfl_xor_sync(~0u, sum, 2));
    data[T] = sum + 1;
}

// 1 x 32: no __syncwarp()
KERNEL(volatile_warp_sum) {
    __shared__ volatile int cells[32];
    cells[T] = T;
    for (int half = 16; half; half /= 2) {
        FIX(__syncwarp());
        if (T < half) cells[T] += cells[T + half];
    }
    if (T == 0) data[0] = cells[0];
}

// 1 x 64: no __syncwarp()
KERNEL(tiles_of_eight) {
    data[T] = T;
    __syncwarp(0xFFu << (T & 24));
    flags[T] = data[T ^ EITHER(8, 7)];
}

// 1 x 32: no __syncwarp()
KERNEL(odd_and_even_lanes) {
    data[T] = T;
    __syncwarp(0x55555555u << (T & 1));
    flags[T] = data[T ^ EITHER(1, 2)];
}

// 1 x 32: no __syncwarp()
KERNEL(order_through_a_third_lane) {
    if (T == 0) data[0] = 1;
    if (T < 2) { FIX(__syncwarp(0b11)); }
    if (T == 1 || T == 6) __syncwarp(0b1000010);
    if (T == 6 || T == 7) __syncwarp(0b11000000);
    if (T == 7) flags[0] = data[0];
}

// 2 x 96: no __syncthreads()
KERNEL(named_barrier) {
    data[ID] = T;
    if (T < 64) PTX("bar.sync 1, 64;");
    if (T < 32) flags[ID] = data[ID + EITHER(64, 32)];
}

// 2 x 64: no __syncthreads()
KERNEL(producer_arrives) {
    if (T < 32) {
        EITHER(PTX("bar.arrive 1, 64;"), data[ID] = 1);
        EITHER(data[ID] = 1, PTX("bar.arrive 1, 64;"));
    } else {
        PTX("bar.sync 1, 64;");
        flags[ID] = data[ID - 32];
    }
}

// 1 x 96: no __syncthreads()
KERNEL(order_through_a_third_warp) {
    if (T < 32) data[T] = 1;
    if (T < 64) { FIX(PTX("bar.sync 1, 64;")); }
    if (T >= 32) PTX("bar.sync 2, 64;");
    if (T >= 64) flags[T] = data[T - 64];
}

// 1 x 64: no __syncthreads()
KERNEL(counting_barrier) {
    data[T] = T;
    int count = EITHER(1, __syncthreads_count(T & 1));
    flags[T] = data[T ^ 32] + count;
}

// 2 x 64: store different values in the same instruction
KERNEL(same_value) { data[B] = EITHER(T, B + 1); }

// 1 x 64: no __syncthreads()
KERNEL(same_value_in_two_places) {
    if (T == 0) data[0] = 7;
    if (T == 33) data[flags[0]] = EITHER(8, 7);
}

// 1 x 64: races with another thread's read
KERNEL(lost_update) { EITHER(data[0] += 1, atomicAdd(data, 1)); }

// 1 x 64: no __syncthreads()
KERNEL(bytes_of_one_word) {
    if (T == 0) data[0] = 0x01010101;
    if (T >= 32) ((char*)data)[T - EITHER(32, 28)] = 2;
}

// 1 x 64: no __syncthreads()
KERNEL(part_of_a_vector) {
    if (T < 32) ((int4*)data)[T] = make_int4(1, 2, 3, 4);
    if (T == 63) flags[0] = data[EITHER(127, 128)];
}

// 1 x 64: no __syncthreads()
KERNEL(shared_atomics_after_clearing) {
    __shared__ int bins[4];
    if (T < 4) bins[T] = 0;
    __syncthreads();
    if (T >= 32) atomicAdd(&bins[T % 4], 1);
    FIX(__syncthreads());
    if (T < 4) data[T] = bins[T];
}

__device__ __noinline__ int fetch(const int* place) { return *place; }

// 2 x 64: no __syncthreads()
KERNEL(generic_pointers) {
    __shared__ int cells[64];
    cells[T] = T;
    FIX(__syncthreads());
    data[ID] = fetch(T & 1 ? &cells[T ^ 32] : flags);
}

// 2 x 32: different blocks
KERNEL(barrier_between_blocks) {
    data[ID] = 1;
    __syncthreads();
    flags[ID] = data[ID ^ EITHER(32, 1)];
}

// 70 x 512: of block (0, 0, 0), thread (5, 0, 0)
KERNEL(blocks_in_different_batches) {
    if (ID == 5) data[0] = 1;
    if (B == 69 && T == 5) flags[0] = data[EITHER(0, 1)];
}

// 70 x 512: different blocks
KERNEL(write_after_reads_of_earlier_batches) {
    flags[ID] = data[B < 69 ? 0 : 1];
    if (B == 69 && T == 0) data[EITHER(0, 2)] = 1;
}

// 2 x 32: different blocks
KERNEL(plain_read_guards_an_atomic) {
    if (T == 0 && EITHER(data[0] < 5, true)) atomicMax(data, 5);
}

// 2 x 32: atomicAdd_block
KERNEL(atomics_of_block_scope) { atomicAdd_block(&data[EITHER(0, B)], 1); }

// 2 x 1: atomicAdd_block
KERNEL(atomics_of_mixed_scope) {
    if (B == 0) atomicOr(data, 1);
    else EITHER(atomicAdd_block, atomicAdd_system)(data, 2);
}

// 2 x 1: different blocks
KERNEL(volatile_store_against_an_atomic) {
    if (B == 0) atomicExch(data, 1);
    else EITHER(VOLATILE(data[0]) = 2, atomicMax(data, 2));
}

// 4 x 32: correct
KERNEL(loop_around_cas) {
    int old = data[0], assumed;
    do old = atomicCAS(data, assumed = old, old * 3 + 1);
    while (old != assumed);
}

// 2 x 32: cp.async.wait_group
KERNEL(copy_not_waited_for) {
    __shared__ int cells[32];
    copy_async(&cells[T], &data[T]);
    FIX(PTX("cp.async.wait_all;"));
    flags[ID] = cells[T];
}

// 2 x 32: cp.async.wait_group
KERNEL(barrier_does_not_finish_a_copy) {
    __shared__ int cells[2][32];
    for (int stage = 0; stage < 2; ++stage) {
        copy_async(&cells[stage][T], &data[T]);
        PTX("cp.async.commit_group;");
    }
    PTX("cp.async.wait_group 1;");
    __syncthreads();
    flags[ID] = cells[EITHER(1, 0)][31 - T];
    PTX("cp.async.wait_group 0;");
}

// 2 x 64: no __syncthreads()
KERNEL(barrier_before_the_wait) {
    __shared__ int cells[64];
    copy_async(&cells[T], &data[T]);
    __syncthreads();
    PTX("cp.async.wait_all;");
    FIX(__syncthreads());
    flags[ID] = cells[T ^ 32];
}

// 2 x 64: no __syncthreads()
KERNEL(copy_over_what_is_being_read) {
    __shared__ int cells[64];
    cells[T] = T;
    __syncthreads();
    flags[ID] = cells[T ^ 32];
    FIX(__syncthreads());
    copy_async(&cells[T], &data[T]);
    PTX("cp.async.wait_all;");
}

// 2 x 32: correct
KERNEL(heap_is_reused) {
    for (int round = 0; round < 2; ++round) {
        if (T % 2 == round) {
            int* block = (int*)malloc(16);
            VOLATILE(*block) = ID;
            free(block);
        }
    }
}
