// Races that fences, flags and locks prevent. `FIRST` is 0 or 1, so that each role is tried in both blocks.

#include "pairs.h"

#define IS_FIRST (B == FIRST)

__device__ inline void wait_for(int* flag, int value) {
    while (atomicAdd(flag, 0) != value) {}
}
__device__ inline void take(int* lock) {
    while (atomicCAS(lock, 0, 1) != 0) {}
}
__device__ inline void lock(int* lock) {
    take(lock);
    __threadfence();
}
__device__ inline void unlock(int* lock) {
    __threadfence();
    atomicExch(lock, 0);
}

// 2 x 1: needs a __threadfence() between its access and setting
KERNEL(writer_has_no_fence) {
    if (IS_FIRST) {
        data[0] = 1;
        FIX(__threadfence());
        atomicExch(flags, 1);
    } else {
        wait_for(flags, 1);
        __threadfence();
        data[1] = data[0];
    }
}

// 2 x 1: only for its own block
KERNEL(writer_fences_for_its_block) {
    if (IS_FIRST) {
        data[0] = 1;
        EITHER(__threadfence_block(), __threadfence());
        atomicExch(flags, 1);
    } else {
        wait_for(flags, 1);
        data[1] = VOLATILE(data[0]);
    }
}

// 2 x 1: did not acquire it
KERNEL(reader_has_no_fence) {
    if (IS_FIRST) {
        data[0] = 1;
        __threadfence();
        atomicExch(flags, 1);
    } else {
        wait_for(flags, 1);
        data[1] = EITHER(data[0], VOLATILE(data[0]));
    }
}

// 2 x 1: did not acquire it
KERNEL(reader_fences_for_its_block) {
    if (IS_FIRST) {
        data[0] = 1;
        __threadfence();
        VOLATILE(flags[0]) = 1;
    } else {
        while (!VOLATILE(flags[0])) {}
        EITHER(__threadfence_block(), __threadfence());
        data[1] = data[0];
    }
}

// 2 x 1: different blocks
KERNEL(write_after_the_fence) {
    if (IS_FIRST) {
        FIX(data[0] = 1);
        __threadfence();
        data[EITHER(0, 2)] = 1;
        atomicExch(flags, 1);
    } else {
        wait_for(flags, 1);
        data[1] = VOLATILE(data[0]);
    }
}

// 2 x 1: different blocks
KERNEL(read_after_the_flag) {
    if (IS_FIRST) {
        data[1] = VOLATILE(data[0]);
        __threadfence();
        atomicExch(flags, 1);
        data[2] = VOLATILE(data[EITHER(0, 3)]);
    } else {
        while (!atomicExch(flags, 0)) {}
        VOLATILE(data[0]) = 1;
    }
}

// 2 x 1: different blocks
KERNEL(flag_is_a_plain_store) {
    if (IS_FIRST) EITHER(flags[0] = 1, VOLATILE(flags[0]) = 1);
    else wait_for(flags, 1);
}

// 1 x 64: needs a __threadfence()
KERNEL(flag_in_shared_memory) {
    __shared__ int flag, value;
    if (T == 0) flag = 0;
    __syncthreads();
    if (T == 32 * FIRST) {
        VOLATILE(value) = 1;
        FIX(__threadfence_block());
        VOLATILE(flag) = 1;
    } else {
        while (!VOLATILE(flag)) {}
        __threadfence_block();
        data[T] = value;
    }
}

// 2 x 1: needs a __threadfence() between its access and setting
KERNEL(release_store) {
    int seen = 0;
    if (IS_FIRST) {
        data[0] = 1;
        asm volatile("st." EITHER("relaxed", "release") ".gpu.u32 [%0], 1;" ::"l"(flags) : "memory");
    } else {
        while (!seen) asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(flags) : "memory");
        data[1] = data[0];
    }
}

// 2 x 1: did not acquire it
KERNEL(acquire_load) {
    int seen = 0;
    if (IS_FIRST) {
        data[0] = 1;
        asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(flags) : "memory");
    } else {
        while (!seen)
            asm volatile("ld." EITHER("relaxed", "acquire") ".gpu.u32 %0, [%1];" : "=r"(seen) : "l"(flags) : "memory");
        data[1] = data[0];
    }
}

// 2 x 64: races with
KERNEL(passed_on_through_scopes) {
    int turn = 2 * (B ^ FIRST) + T / 32;
    if (T % 32) return;
    wait_for(flags, turn);
    VOLATILE(data[0]) += 1;
    if (turn == 1) EITHER(__threadfence_block(), __threadfence());
    else __threadfence_block();
    atomicExch(flags, turn + 1);
}

// 3 x 1: different blocks
KERNEL(one_flag_for_two_writers) {
    if (B < 2) {
        data[B] = 1;
        __threadfence();
        EITHER(VOLATILE(flags[0]) = 2, atomicAdd(flags, 1));
    } else {
        wait_for(flags, 2);
        __threadfence();
        data[2] = data[0] + data[1];
    }
}

// 40 x 64: different blocks
KERNEL(chain_of_blocks) {
    if (T == 0 && B > 0) wait_for(&flags[B - 1], 1), __threadfence();
    __syncthreads();
    data[ID] = B ? data[ID - 64] + data[T] : 1;
    FIX(__syncthreads());
    if (T == 0) __threadfence(), atomicExch(&flags[B], 1);
}

// 70 x 512: needs a __threadfence() between its access and setting
KERNEL(last_block_reduction) {
    __shared__ bool is_last;
    if (T == 0) {
        VOLATILE(data[B]) = B;
        FIX(__threadfence());
        is_last = atomicInc((unsigned*)flags, gridDim.x) == gridDim.x - 1;
    }
    __syncthreads();
    if (is_last && T < gridDim.x) atomicAdd(&flags[1], VOLATILE(data[T]));
    if (is_last && T == 0) flags[0] = 0;
}

// 8 x 64: different blocks
KERNEL(block_that_is_not_the_last) {
    __shared__ bool is_last;
    if (T == 0) {
        data[B] = B;
        __threadfence();
        is_last = atomicAdd(flags, 1) == gridDim.x - EITHER(2, 1);
    }
    __syncthreads();
    if (is_last && T < gridDim.x) atomicAdd(&flags[1], data[T]);
}

// 4 x 32: races with another thread's atomic update
KERNEL(last_to_arrive_resets_the_counter) {
    if (B == 0) atomicAdd(flags, 1);
    bool is_last = atomicAdd(flags, 1) == EITHER(100, 159);
    data[ID] = atomicAdd(&flags[1 + T], 1);
    if (is_last) flags[0] = 0;
}

// 8 x 64: different blocks
KERNEL(all_fence_and_one_counts) {
    __shared__ bool is_last;
    data[ID] = 1;
    __threadfence();
    FIX(__syncthreads());
    if (T == 0) is_last = atomicAdd(flags, 1) == gridDim.x - 1;
    __syncthreads();
    if (is_last)
        for (int i = T; i < 512; i += 64) atomicAdd(&flags[1], data[i]);
}

// 4 x 32: different blocks
KERNEL(some_fence_and_one_counts) {
    __shared__ bool is_last;
    if (T < 5) data[5 * B + T] = 1;
    if (T < EITHER(4, 5)) __threadfence();
    __syncwarp();
    if (T == 9) is_last = atomicAdd(flags, 1) == gridDim.x - 1;
    __syncthreads();
    __threadfence();
    if (is_last && T < 20) atomicAdd(&flags[1], data[T]);
}

// 4 x 32: different blocks
KERNEL(odd_lanes_publish) {
    if (T & 1) {
        data[ID] = 1;
        FIX(__syncwarp(0xAAAAAAAA));
        if (T == 1) __threadfence(), atomicAdd(flags, 1);
        wait_for(flags, 4);
        flags[1 + ID] = VOLATILE(data[ID ^ 32]);
    }
}

__device__ inline void meet(int* counter, int round) {
    __syncthreads();
    if (T == 0) {
        __threadfence();
        atomicAdd(counter, 1);
        while (VOLATILE(*counter) < round * gridDim.x) {}
        __threadfence();
    }
    __syncthreads();
}

// 8 x 64: different blocks
KERNEL(barrier_of_the_grid) {
    for (int round = 0; round < 3; ++round) {
        data[ID] = round;
        meet(flags, EITHER(round, 2 * round) + 1);
        flags[1 + ID] = data[(ID + 64) % 512];
        FIX(meet(flags, 2 * round + 2));
    }
}

// 8 x 64: different blocks
KERNEL(late_reader_between_earlier_ones) {
    flags[1 + ID] = data[0];
    meet(flags, 1);
    if (B == 3 + FIRST) flags[1 + ID] += VOLATILE(data[1]) + data[0];
    FIX(meet(flags, 2));
    if (B == 4 - FIRST && T == 0) data[0] = 1;
}

// 4 x 1: different blocks
KERNEL(two_readers_at_once_after_another) {
    if (B == 0) flags[1] = data[0];
    __syncthreads();
    if (B == 1 || B == 2) flags[1 + B] = data[0];
    if (B < 3) {
        if (EITHER(B != 1 + FIRST, true)) __threadfence();
        atomicAdd(flags, 1);
    } else {
        wait_for(flags, 3);
        __threadfence();
        data[0] = 1;
    }
}

// 3 x 40: needs a __threadfence() between its access and setting
KERNEL(unlock_has_no_fence) {
    lock(flags);
    data[0] += 1;
    FIX(__threadfence());
    atomicExch(flags, 0);
}

// 3 x 40: did not acquire it
KERNEL(lock_has_no_fence) {
    take(flags);
    EITHER(data[0], VOLATILE(data[0])) += 1;
    __threadfence();
    VOLATILE(flags[0]) = 0;
}

// 2 x 1: __threadfence()
KERNEL(one_locker_has_no_fence) {
    take(flags);
    if (EITHER(!IS_FIRST, true)) __threadfence();
    VOLATILE(data[0]) = B + 1;
    unlock(flags);
}

// 2 x 1: __threadfence()
KERNEL(one_locker_fences_for_its_block) {
    take(flags);
    if (EITHER(IS_FIRST, false)) __threadfence_block();
    else __threadfence();
    VOLATILE(data[0]) = B + 1;
    unlock(flags);
}

// 2 x 33: atomicAdd_block
KERNEL(lock_of_block_scope) {
    int own = EITHER(0, B);
    while (atomicCAS_block(&flags[own], 0, 1) != 0) {}
    __threadfence_block();
    data[own] += 1;
    __threadfence_block();
    atomicExch_block(&flags[own], 0);
}

// 2 x 1: different blocks
KERNEL(two_locks_for_one_place) {
    lock(&flags[EITHER(B, 0)]);
    data[0] += 1;
    unlock(&flags[EITHER(B, 0)]);
}

// 2 x 1: different blocks
KERNEL(read_without_the_lock) {
    if (IS_FIRST || EITHER(false, true)) lock(flags);
    data[1 + B] = data[0];
    if (IS_FIRST) data[0] = 5;
    if (IS_FIRST || EITHER(false, true)) unlock(flags);
}

// 2 x 1: different blocks
KERNEL(write_after_unlocking) {
    lock(flags);
    data[1 + B] = data[0];
    FIX(if (IS_FIRST) data[0] = 5);
    unlock(flags);
    if (IS_FIRST) data[EITHER(0, 3)] = 5;
}

// 40 x 64: different
KERNEL(a_lock_for_each_bin) {
    int bin = ID * 7 % 500;
    lock(&flags[bin]);
    data[EITHER(bin / 2, bin)] += 1;
    unlock(&flags[bin]);
}

// 4 x 1: correct
KERNEL(handed_over_under_a_lock) {
    data[10 + B] = B;
    lock(flags);
    int previous = data[0];
    data[0] = B + 1;
    unlock(flags);
    if (previous) data[20 + B] = data[10 + previous - 1];
}

// 2 x 1: correct
KERNEL(fence_of_a_lock_acquires_an_earlier_flag) {
    if (IS_FIRST) {
        data[0] = 1;
        __threadfence();
        atomicExch(&flags[1], 1);
    } else {
        wait_for(&flags[1], 1);
        lock(flags);
        data[1] = 1;
        unlock(flags);
        data[2] = data[0];
    }
}

// 4 x 1: correct
KERNEL(two_locks_with_one_fence) {
    take(&flags[0]);
    lock(&flags[1 + B]);
    data[1 + B] = 1;
    unlock(&flags[1 + B]);
    data[0] += 1;
    unlock(&flags[0]);
}

// 4 x 64: correct
KERNEL(lock_for_a_whole_block) {
    if (T == 0) take(flags);
    __syncthreads();
    VOLATILE(data[T]) += B;
    __threadfence();
    __syncthreads();
    if (T == 0) atomicExch(flags, 0);
}

// 2 x 20: correct
KERNEL(ticket_lock) {
    int ticket = atomicAdd(&flags[0], 1);
    while (VOLATILE(flags[1]) != ticket) {}
    __threadfence();
    data[0] += 1;
    __threadfence();
    VOLATILE(flags[1]) = ticket + 1;
}

// 2 x 8: correct
KERNEL(turn_is_read_again) {
    while (VOLATILE(flags[0]) != ID) {}
    VOLATILE(flags[0]) += 1;
}

// 4 x 32: correct
KERNEL(initialised_once) {
    if (atomicCAS(flags, 0, 1) == 0) {
        data[0] = 5;
        __threadfence();
        atomicExch(flags, 2);
    }
    wait_for(flags, 2);
    __threadfence();
    data[1 + ID] = data[0];
}

// 4 x 32: correct
KERNEL(stop_when_found) {
    for (int i = 0; i < 100 && !VOLATILE(flags[0]); ++i)
        if (ID * i == 60) VOLATILE(flags[0]) = 1;
}
